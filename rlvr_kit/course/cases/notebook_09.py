"""Cases for the exercises of notebook 09."""

from rlvr_kit.course import Case

EXERCISES = {
    "9.1": [
        Case(([0, 0, 1], [1, 0, 1]), (1, 0), "The first item rose, and none fell."),
        Case(([1, 0, 1, 0], [0, 1, 1, 0]), (1, 1), "The mean is unchanged, but two items flipped."),
        Case(([0.5, 1, 0.25], [0.75, 0.5, 0]), (1, 2), "Count items. Scores need not be 0 or 1."),
    ],
    "9.2": [
        Case(([1, 3], 4, 1), 0.5, "pass@1 is the share of all samples that are right."),
        Case(([0, 4], 4, 2), 0.5, "More samples never solve the first task. Work out each task on its own."),
        Case(([1], 4, 2), 0.5, "Of the 6 ways to pick 2 of 4 samples, 3 include the right one."),
        Case(([0, 1, 2], 4, 4), 2 / 3, "With k = n, a task counts if any sample is right."),
    ],
    "9.3": [
        Case(([([-1], [-2]), ([-3], [-2])],), 0.5, "The log-probability nearer 0 is the likelier."),
        Case(([([-1, -1, -1], [-2])],), 1.0, "The chosen reply is longer, but each token is likelier."),
        Case(([([-1], [-1, -1])],), 0.0, "Per token this is a tie, which is not a win."),
    ],
}
