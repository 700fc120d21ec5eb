"""The settings of a run, in the reader's words, checked without torch. presets.py fills the gaps."""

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


def _setting(meaning: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Settings:
    """None means that the kit picks."""

    model: str | None = _setting("a hub id or a folder")
    steps: int | None = _setting("batches of answers to sample and learn from")
    seed: int = _setting("the same seed gives the same run on one machine", 0)
    prompts_per_step: int | None = _setting("tasks in each step")
    group_size: int = _setting("answers to each prompt", 8)
    max_new_tokens: int | None = _setting("the length limit of an answer")
    learning_rate: float | None = _setting("of AdamW, constant")
    temperature: float = _setting("of sampling, in training and evaluation", 1.0)
    top_p: float = _setting("of sampling, in training and evaluation", 1.0)
    instruction: str | None = _setting("added to bare questions in place of the verifier's own")
    lora: bool | None = _setting("train LoRA adapters, not all weights")
    device: str | None = _setting("cpu or cuda")
    precision: str | None = _setting("fp32, bf16 or fp16")
    algorithm: str = _setting("grpo", "grpo")
    checkpoint_every: int | None = _setting(
        "steps between checkpoints; one is also written every five minutes"
    )
    eval_every: int | None = _setting("steps between held-out evaluations, besides before and after")
    save_model: bool = _setting("save the trained model in the run's folder", True)
    grpo: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "any other setting of TRL's GRPOConfig"}
    )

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
