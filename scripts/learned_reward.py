"""The reward model of notebook 09, for the recorded study: this runs the notebook's own cells.

`fit(rollouts)` returns a function (completion, reference, prompt) for `rk.Bonus`. It ignores the reference.
"""

import nbformat

from rlvr_kit.resources import NOTEBOOKS


def fit(rollouts):
    names = {"__name__": "reward_model", "print": lambda *_: None}
    for cell in nbformat.read(NOTEBOOKS / "09_side_effects.ipynb", as_version=4).cells:
        if "reward-model" in cell.metadata.get("tags", ()):
            exec(cell.source, names)
    return names["fit"](rollouts)
