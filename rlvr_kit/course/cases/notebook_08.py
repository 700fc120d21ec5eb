"""Cases for the exercises of notebook 08."""

from rlvr_kit.course import Case

EXERCISES = {
    "8.1": [
        Case(([1, 0], [0, 0], 0.1), [0.5, -0.5], "Subtract the group's mean reward."),
        Case(([0, 0], [1, 0], 0.1), [0.05, -0.05], "Do not divide by the spread: a small bonus stays small."),
        Case(([0, 0, 0], [1, 1, 1], 0.5), [0, 0, 0], "A bonus that every answer earns teaches nothing."),
        Case(
            ([1, 0], [0, 1], 1.0), [0, 0], "At weight 1, a formatted wrong answer ties with a bare right one."
        ),
    ],
    "8.2": [
        Case(([0.2, 0.9, 1.0, 1.0], 0.9, 2), 3, "Steps count from 1, and a rate equal to the level counts."),
        Case(([1.0, 0.5, 1.0, 1.0], 0.9, 2), 4, "The steps must come in a row."),
        Case(([0.0, 0.0, 0.0], 0.9, 2), None, "Steady at 0 is not learned."),
        Case(([1.0], 0.9, 2), None, "The window is not full yet."),
    ],
}
