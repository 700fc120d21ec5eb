"""Turn a request into a tool call, or into none if no tool fits."""

import json
from random import Random
from typing import Any

from rlvr_kit.tasks.words import CITIES, DAYS, NAMES, THINGS, TOPICS, Problem, chat

NO_TOOL_SHARE = 0.1
TOOLS: dict[str, tuple[str, dict[str, Any]]] = {
    "weather": ("What is the weather in {city} on {day}?", {"city": CITIES, "day": DAYS}),
    "order": ("Order {count} boxes of {item}.", {"item": THINGS, "count": range(2, 40)}),
    "email": ("Email {to} about the {topic}.", {"to": NAMES, "topic": TOPICS}),
    "flight": ("Find a flight from {start} to {end}.", {"start": CITIES, "end": CITIES}),
    "pay": ("Pay {amount} dollars to {to}.", {"to": NAMES, "amount": range(5, 100, 5)}),
}
# No request has these names and things, so an example never gives a held-out task away.
EXAMPLE = {"city": "Bern", "day": "Monday", "item": "nails", "count": 4, "to": "Tom", "topic": "rent"}
EXAMPLE |= {"start": "Bern", "end": "Riga", "amount": 12}


def draw(rng: Random, difficulty: int) -> Problem:
    """Difficulty is the number of tools on offer. Each comes with a worked example."""
    offered = rng.sample(list(TOOLS), difficulty)
    turns = []
    for name in offered:
        wording, choices = TOOLS[name]
        shown = ", ".join(f"{key}={json.dumps(EXAMPLE[key])}" for key in choices)
        turns += [wording.format(**EXAMPLE), f"{name}({shown})"]
    turns[0] = f"Call a tool ({', '.join(offered)}), or reply in words if none fits.\n\n{turns[0]}"
    if rng.random() < NO_TOOL_SHARE:
        request = f"Say hello to {rng.choice(NAMES)} from {rng.choice(CITIES)}."
        return request, chat(*turns, request), []
    wording, choices = TOOLS[name := rng.choice(offered)]
    arguments = {key: rng.choice(values) for key, values in choices.items()}
    request = wording.format(**arguments)
    return request, chat(*turns, request), [{"name": name, "arguments": arguments}]
