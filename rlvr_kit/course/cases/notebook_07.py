"""Cases for the exercises of notebook 07."""

from rlvr_kit.course import Case

EXERCISES = {
    "7.1": [
        Case((100, 400, 100, 25), 0.5, "A quarter of 400 zeros is 100 right answers, beside 100 accepted."),
        Case((300, 500, 50, 0), 0.0, "The sample found no false negative."),
        Case((0, 800, 100, 5), 1.0, "Nothing was accepted, so every right answer was rejected."),
        Case((90, 100, 20, 2), 0.1, "Divide by all right answers: the accepted and the rejected ones."),
    ],
    "7.2": [
        Case(([1, 0, 0], [True, True, False]), [1], "Answer 1 is right, and scores below the group's mean."),
        Case(
            ([1, 0, 0], [True, False, False]), [], "Wrong answers are pushed down too, but they deserve it."
        ),
        Case(([0, 0, 0], [True, False, False]), [], "It is a false negative. But is it below the mean?"),
        Case(([0, 1, 0], [True, False, True]), [0, 2], "List every right answer that is below the mean."),
        Case(([1, 0.5], [True, True]), [1], "A score need not be 0 to lie below the mean."),
    ],
}
