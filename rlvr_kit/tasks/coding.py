"""One-line Python functions with six tests each: short enough for a 135M model to get partly right."""

from random import Random
from typing import Any

# The parameter, what the function returns in words and in Python, and the lowest difficulty that asks for it.
PROBLEMS = [
    ("x", "x times {a}, plus {b}", "x * {a} + {b}", 1),
    ("x", "the larger of x and {b}", "max(x, {b})", 1),
    ("x", "the smaller of x and {b}", "min(x, {b})", 1),
    ("x", "whether x is at least {b}", "x >= {b}", 1),
    ("x", "the distance between x and {b}", "abs(x - {b})", 1),
    ("x", "x if x is above {b}, and otherwise {a}", "x if x > {b} else {a}", 1),
    ("x", "whether x is below {a} or above {c}", "x < {a} or x > {c}", 2),
    ("x", "x plus {a} if x is even, and otherwise {b}", "x + {a} if x % 2 == 0 else {b}", 2),
    ("xs", "the numbers in the list xs that are above {b}", "[x for x in xs if x > {b}]", 2),
    ("xs", "the sum of the list xs, but at most {c}", "min(sum(xs), {c})", 2),
    ("xs", "how many numbers in the list xs are below {b}", "sum(x < {b} for x in xs)", 3),
    ("xs", "the last {a} items of the list xs, each plus {b}", "[x + {b} for x in xs[-{a}:]]", 3),
    ("x", "x, limited to the range from {a} to {c}", "max({a}, min(x, {c}))", 3),
    ("xs", "the sum of the even numbers above {b} in xs", "sum(x for x in xs if x % 2 == 0 and x > {b})", 4),
    (
        "xs",
        "the smallest number above {b} in xs, or {a} if none",
        "min((x for x in xs if x > {b}), default={a})",
        4,
    ),
    ("xs", "the indices of the numbers above {b} in xs", "[i for i, x in enumerate(xs) if x > {b}]", 5),
]


def draw(rng: Random, difficulty: int) -> tuple[str, str, dict[str, Any]]:
    parameter, words, expression, _ = rng.choice([row for row in PROBLEMS if row[3] <= difficulty])
    a, b = rng.randint(2, 9), rng.randint(10, 50)
    words, expression = (text.format(a=a, b=b, c=a + b) for text in (words, expression))
    function = eval(f"lambda {parameter}: {expression}")  # Our own table, never a model's output.
    cases = Random(words)  # The same problem has the same tests under every seed.
    # On each boundary and to either side of it, so that a near miss passes some tests and fails others.
    inputs: list[Any] = [a - 1, a, b - 1, b, a + b + 1, a + b + 2]
    if parameter == "xs":
        inputs = [[], [b], [a, b + 1]] + [cases.sample(range(2 * b), size) for size in (3, 4, 10)]
    reference = {
        "tests": [f"assert f({value}) == {function(value)}" for value in inputs],
        "solution": f"def f({parameter}):\n    return {expression}",
    }
    return words, f"Write a Python function f({parameter}) that returns {words}.", reference
