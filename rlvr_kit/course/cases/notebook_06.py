"""Cases for the exercises of notebook 06."""

from rlvr_kit.course import Case

CURVE = [(0, 0.05), (200, 0.3), (400, 0.25), (600, 0.4)]

EXERCISES = {
    "6.1": [
        Case(([0, 0],), True, "Sixteen wrong answers in a row are enough."),
        Case(([3, 8, 8],), True, "A prompt that has been learned is stuck too."),
        Case(([0, 0, 2],), False, "Only the last two groups count. This one has become learnable."),
        Case(([0],), False, "One group is not enough evidence."),
        Case(([0, 8],), False, "Both groups are flat, but the pass rate is moving."),
        Case(([4, 4],), False, "Mixed groups are the ones that teach."),
    ],
    "6.2": [
        Case((CURVE, 0.4), 600, "Reaching the target exactly counts."),
        Case((CURVE, 0.25), 200, "Take the first evaluation at or above the target, not the nearest."),
        Case((CURVE, 0.5), None, "This run never got there."),
    ],
}
