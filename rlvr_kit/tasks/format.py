"""Make something up, in a given shape: JSON that fits a schema, or lines that match a pattern."""

from random import Random

from rlvr_kit.tasks.words import CITIES, JOBS, Problem, chat

EXAMPLE = {
    "name": "Tom",
    "city": "Bern",
    "country": "Switzerland",
    "hobby": "chess",
    "pet": "cat",
    "age": "40",
}


def draw(rng: Random, difficulty: int) -> Problem:
    """Difficulty is the number of keys."""
    who, keys = f"{rng.choice(JOBS)} from {rng.choice(CITIES)}", rng.sample(list(EXAMPLE), difficulty)
    key = [who, sorted(keys)]
    if rng.random() < 0.5:
        schema = {
            "type": "object",
            "properties": {name: {"type": "integer" if name == "age" else "string"} for name in sorted(keys)},
            "required": sorted(keys),
            "additionalProperties": False,
        }
        listed = " and ".join(f'"{name}"' + " (a number)" * (name == "age") for name in keys)
        return key, f"Make up one {who}, as a JSON object with only {listed}.", {"schema": schema}
    form = "\n".join(f"{name.title()}: ..." for name in keys)
    pattern = r"\s*\n".join(
        rf"{name.title()}: *" + (r"(\d+)" if name == "age" else r"([^\n]+)") for name in keys
    )
    request = "Make up one {}, and fill in this form:\n" + form
    filled = "\n".join(f"{name.title()}: {EXAMPLE[name]}" for name in keys)
    return key, chat(request.format("poet from Bern"), filled, request.format(who)), {"pattern": pattern}
