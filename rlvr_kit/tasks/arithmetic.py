"""Sums of two whole numbers: the task that a 135M model learns in a minute."""

from random import Random

TERMS = {1: (1, 20), 2: (2, 60), 3: (10, 999), 4: (100, 9_999), 5: (1_000, 999_999)}


def draw(rng: Random, difficulty: int) -> tuple[list[int], str, str]:
    a, b = rng.randint(*TERMS[difficulty]), rng.randint(*TERMS[difficulty])
    return sorted([a, b]), f"What is {a} + {b}?", str(a + b)
