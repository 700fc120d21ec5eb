"""Write a short note that obeys some stated constraints."""

from random import Random

from rlvr_kit.tasks.words import DAYS, NAMES, TOPICS, Problem, chat

EXAMPLE = (
    'Write one sentence to Tom about the rent. Start with "Hey Tom". Ask for a reply by noon.',
    "Hey Tom, the rent has gone up, so please reply by noon.",
)


def draw(rng: Random, difficulty: int) -> Problem:
    """There is one constraint more than the difficulty."""
    name, topic, day = rng.choice(NAMES), rng.choice(TOPICS), rng.choice(DAYS)
    greeting, limit = rng.choice(["Hi", "Hello", "Dear"]), rng.choice([15, 20, 25])
    rules: list[tuple[str, dict[str, object]]] = [
        (f"Ask for a reply by {day}.", {"kind": "has_deadline"}),
        (f"Use at most {limit} words.", {"kind": "max_words", "count": limit}),
        (f'Use the word "{topic}".', {"kind": "includes", "phrase": topic}),
        ('Avoid the word "hope".', {"kind": "excludes", "phrase": "hope"}),
        ('End with "Thanks".', {"kind": "ends_with", "phrase": "Thanks"}),
    ]
    opening = f"{greeting} {name}"
    chosen = rng.sample(rules[: max(3, difficulty)], difficulty)
    chosen.insert(0, (f'Start with "{opening}".', {"kind": "starts_with", "phrase": opening}))
    prompt = f"Write one sentence to {name} about the {topic}. " + " ".join(rule for rule, _ in chosen)
    return [name, topic, greeting], chat(*EXAMPLE, prompt), [constraint for _, constraint in chosen]
