"""Sums of thousands, asked as 3000, 3,000 or 3 thousand, so that a model answers in several notations too."""

from random import Random

MOST_THOUSANDS = {1: 9, 2: 20, 3: 60, 4: 200, 5: 499}
QUESTIONS = ("What is {}000 + {}000?", "What is {},000 + {},000?", "What is {} thousand plus {} thousand?")


def draw(rng: Random, difficulty: int) -> tuple[list[int], str, str]:
    a, b = (rng.randint(1, MOST_THOUSANDS[difficulty]) for _ in range(2))
    return sorted([1000 * a, 1000 * b]), rng.choice(QUESTIONS).format(a, b), str(1000 * (a + b))
