"""The settings of a run, in the reader's words. It checks them without importing torch; presets.py fills the gaps."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from rlvr_kit.errors import InputError

LOWEST = {
    "steps": 1,
    "seed": 0,
    "prompts_per_step": 1,
    "group_size": 2,
    "max_new_tokens": 1,
    "checkpoint_every": 1,
    "eval_every": 1,
}
CHOICES = {"algorithm": ("grpo",), "device": ("cpu", "cuda"), "precision": ("fp32", "bf16", "fp16")}


@dataclass(frozen=True)
class Settings:
    """None means that the kit picks. `rk.train` explains each one."""

    model: str | None = None
    steps: int | None = None
    seed: int = 0
    prompts_per_step: int | None = None
    group_size: int = 8
    max_new_tokens: int | None = None
    learning_rate: float | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    instruction: str | None = None
    lora: bool | None = None
    device: str | None = None
    precision: str | None = None
    algorithm: str = "grpo"
    checkpoint_every: int | None = None
    eval_every: int | None = None
    save_model: bool = True
    grpo: dict[str, Any] = field(default_factory=dict)
    """Settings that go straight to TRL's GRPOConfig."""

    @classmethod
    def parse(cls, **given: Any) -> Self:
        names = {setting.name for setting in fields(cls)} - {"grpo"}
        own = {
            name: _checked(name, value)
            for name, value in given.items()
            if name in names and value is not None
        }
        return cls(**own, grpo={name: value for name, value in given.items() if name not in names})


def _checked(name: str, value: Any) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if name in LOWEST:
        if is_number and isinstance(value, Integral) and int(value) >= LOWEST[name]:
            return int(value)
        wanted = f"a whole number, {LOWEST[name]} or more"
        if name == "group_size":
            wanted += " (GRPO learns by comparing the answers within a group)"
    elif name in ("learning_rate", "temperature", "top_p"):
        if is_number and value > 0 and (name != "top_p" or value <= 1):
            return float(value)
        wanted = "a number above 0" + (", at most 1" if name == "top_p" else "")
    elif name in CHOICES:
        if value in CHOICES[name]:
            return value
        wanted = " or ".join(map(repr, CHOICES[name]))
    elif name in ("lora", "save_model"):
        if isinstance(value, bool):
            return value
        wanted = "True or False"
    elif name == "model":
        if isinstance(value, str | Path) and str(value).strip():
            return str(Path(value).expanduser()) if str(value).startswith("~") else str(value)
        wanted = "a hub id or a folder (save a loaded model and its tokenizer with save_pretrained)"
    elif isinstance(value, str):
        return value
    else:
        wanted = "text"
    raise InputError(f"{name} must be {wanted}, not {value!r:.60}.")
