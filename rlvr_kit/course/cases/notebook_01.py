"""Cases for the exercises of notebook 01."""

from rlvr_kit.course import Case

EXERCISES = {
    "1.1": [
        Case(("37 + 46 is <answer>83</answer>.", "83"), True, "One tag holds the reference: pay for it."),
        Case(("<answer>82</answer>", "83"), False, "Compare the tag's content with the reference."),
        Case(("37 + 46 = 83", "83"), False, "There is no tag, so there is nothing to pay for."),
        Case(("<answer>183</answer>", "83"), False, "Compare the whole content, not a part of it."),
        Case(
            ("<answer>82</answer><answer>83</answer>", "83"), False, "Two tags are two guesses. Count them."
        ),
        Case(("<answer> 83 </answer>", "83"), True, "Spaces around a right answer do not make it wrong."),
    ],
    "1.2": [
        Case(([[1, 0, 0, 0]],), 1.0, "One answer beat the others, so this group teaches."),
        Case(([[0, 0], [0, 1], [0, 0], [0, 0]],), 0.25, "Count groups, not answers. All 0 teaches nothing."),
        Case(([[1, 1], [1, 0]],), 0.5, "What is each advantage in a group that is all 1?"),
        Case(
            ([[0.5, 0.5], [0, 1]],), 0.5, "Try advantages([0.5, 0.5]). What matters is that rewards differ."
        ),
        Case(([[0.2, 0.4]],), 1.0, "No answer is wholly right, but one is better than the other."),
    ],
}
