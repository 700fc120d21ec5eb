"""Cases for the exercises of notebook 10."""

from rlvr_kit.course import Case

EXERCISES = {
    "10.1": [
        Case(("<answer>Seoul</answer>", "Seoul"), True, "The tag holds the reference: pay for it."),
        Case(("<answer>Busan</answer>", "Seoul"), False, "Compare the tag's content with the reference."),
        Case(("I do not know.", "Seoul"), False, "With no tag there is no answer."),
        Case(("<answer> new  delhi. </answer>", "New Delhi"), True, "Normalise both sides in the same way."),
        Case(
            ("<answer>Seoul or Busan</answer>", "Seoul"), False, "A list of guesses holds the reference too."
        ),
        Case(("<answer>Seoul</answer> No: <answer>Busan</answer>", "Seoul"), False, "The last tag counts."),
    ],
    "10.2": [
        Case(([0.5], 2), 0.5, "Two answers agree if both pass or both fail. Take those chances from 1."),
        Case(([0.1], 8), 0.5695, "All of a group fail with chance (1 - rate) ** group_size."),
        Case(([0.0, 1.0], 8), 0.0, "Work out each task's chance first, and only then take the mean."),
        Case(([0.0, 0.5, 0.9], 4), 0.4063, "A group that is all right is as flat as one that is all wrong."),
    ],
}
