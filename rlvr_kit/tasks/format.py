"""Make something up, in a given shape: JSON that fits a schema, or lines that match a pattern."""

from random import Random

from rlvr_kit.tasks.words import CITIES, JOBS, Problem

KEYS = dict.fromkeys(["name", "city", "country", "hobby", "email", "language"], "string") | {"age": "integer"}


def draw(rng: Random, difficulty: int) -> Problem:
    """Difficulty is the number of keys."""
    who, keys = f"{rng.choice(JOBS)} from {rng.choice(CITIES)}", rng.sample(list(KEYS), difficulty)
    key = [who, sorted(keys)]
    if rng.random() < 0.5:
        schema = {
            "type": "object",
            "properties": {name: {"type": KEYS[name]} for name in sorted(keys)},
            "required": sorted(keys),
            "additionalProperties": False,
        }
        listed = " and ".join(f'"{name}"' + " (a number)" * (name == "age") for name in keys)
        return key, f"Make up one {who}, as a JSON object with only {listed}.", {"schema": schema}
    form = "\n".join(f"{name.title()}: ..." for name in keys)
    pattern = r"\s*\n".join(
        rf"{name.title()}: *" + (r"(\d+)" if name == "age" else r"([^\n]+)") for name in keys
    )
    return key, f"Make up one {who}, and fill in this form:\n{form}", {"pattern": pattern}
