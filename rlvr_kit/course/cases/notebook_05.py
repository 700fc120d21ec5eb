"""Cases for the exercises of notebook 05."""

from rlvr_kit.course import Case

EXERCISES = {
    "5.1": [
        Case(([1, 0],), [0.707, -0.707], "Subtract the mean, and divide by the sample standard deviation."),
        Case(
            ([1, 0, 0, 0],),
            [1.4997, -0.4999, -0.4999, -0.4999],
            "A rare right answer gets a large advantage.",
        ),
        Case(([0, 0, 0],), [0, 0, 0], "A flat group has no spread. That is what the 1e-4 is for."),
        Case(([1, 1],), [0, 0], "If all are right, none is better than the mean."),
    ],
    "5.2": [
        Case(([0.5], 2), 0.5, "A group is flat if all its answers are right, or all are wrong."),
        Case(([0.1], 8), 0.4305, "Add p to the power G and 1 − p to the power G."),
        Case(([0, 1], 8), 1, "Accuracy is one half, and yet every group is flat. Work prompt by prompt."),
        Case(([0, 0.5, 1], 4), 0.7083, "Average the prompts' chances, not their pass rates."),
    ],
}
