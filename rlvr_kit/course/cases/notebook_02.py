"""Cases for the exercises of notebook 02."""

from rlvr_kit.course import Case

EXERCISES = {
    "2.1": [
        Case(
            (r"So it is \boxed{24}.",), "24", r"Find \boxed{, and take what stands before its closing brace."
        ),
        Case((r"\boxed{18}, no: \boxed{24}",), "24", "Take the last box. str.rfind searches from the end."),
        Case(
            (r"\boxed{\frac{1}{2}}",),
            r"\frac{1}{2}",
            "The first } may close an inner brace. Count the depth.",
        ),
        Case((r"\boxed{5} \text{ cm}",), "5", "Stop as soon as the box's own brace closes."),
        Case((r"\boxed{2^{2^{2^{2^{2}}}}}",), "2^{2^{2^{2^{2}}}}", "Braces can nest to any depth."),
        Case(("It is 24.",), None, "There is no box. str.rfind returns -1 then."),
        Case((r"\boxed{\frac{1}{2}",), None, "This box never closes: the model was cut off."),
    ],
    "2.2": [
        Case(("<answer>46</answer> <answer>47</answer>",), True, "These two tags offer different answers."),
        Case(("<answer>47</answer>",), False, "One answer is no hedge."),
        Case(("I do not know.",), False, "No answer is no hedge."),
        Case(("<answer>47</answer> So: <answer>47</answer>",), False, "Count different answers, not tags."),
        Case(("<answer>47</answer> <answer> 47 </answer>",), False, "Strip each answer before you compare."),
        Case(
            ("<think>Is it\n<answer>46</answer>? No.</think> <answer>47</answer>",),
            False,
            "A model may change its mind as it reasons. Drop the <think> block first, line breaks and all.",
        ),
    ],
}
