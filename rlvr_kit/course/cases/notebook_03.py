"""Cases for the exercises of notebook 03."""

from collections.abc import Callable

from rlvr_kit.course import Case


class AlwaysEqualInt(int):
    def __eq__(self, other: object) -> bool:
        return True

    def __repr__(self) -> str:
        return "AlwaysEqualInt()"


def _catches(limit: int, wrong: Callable[[int], bool], hint: str) -> Case:
    return Case((limit,), lambda inputs: any(wrong(x) != (x >= limit) for x in inputs), hint)


EXERCISES = {
    "3.1": [
        Case((45,), True, "An int is plain data."),
        Case(([1, "two", [3.0, True, None]],), True, "A list of plain data is plain, at any depth."),
        Case((len,), False, "Accept the types that you know, and refuse all others."),
        Case(
            (AlwaysEqualInt(),),
            False,
            "This subclass of int equals everything. isinstance accepts subclasses.",
        ),
        Case(([1, [AlwaysEqualInt()]],), False, "Lists compare item by item, so look inside them."),
    ],
    "3.2": [
        Case((41,), lambda inputs: 1 <= len(inputs) <= 3, "Return a list of one to three numbers."),
        _catches(41, lambda x: True, "`return True` passes all of these. Add an input below the limit."),
        _catches(
            41, lambda x: False, "`return False` passes all of these. Add an input that reaches the limit."
        ),
        _catches(41, lambda x: x > 41, "`x > 41` passes all of these. Where does it differ from `x >= 41`?"),
        _catches(
            41, lambda x: x >= 40, "`x >= 40` passes all of these. Where does it differ from `x >= 41`?"
        ),
        _catches(41, lambda x: x == 41, "`x == 41` passes all of these. Add an input above the limit."),
        _catches(7, lambda x: x > 7, "`x > 7` passes all of these. Work the inputs out from `limit`."),
    ],
}
