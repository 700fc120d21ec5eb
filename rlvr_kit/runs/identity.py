"""What makes a run the same run, so that a resume cannot mix two experiments in one record."""

import dis
import inspect
import json
import re
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType
from typing import Any

from rlvr_kit.errors import InputError
from rlvr_kit.runs.files import to_json
from rlvr_kit.tasks.task import fingerprint
from rlvr_kit.verifiers.base import FunctionVerifier, Verifier

SECRETS = {"token", "hub_token", "proxies"}
# These change how a run is carried out, and not what it learns. The model and tasks go by fingerprint.
FREE_TO_CHANGE = {
    "steps",
    "model",
    "tasks",
    "verifier",
    "device",
    "precision",
    "path",
    "processes",
    "hardware",
    "micro_batch",
    "trl_config",
}
FREE_TO_CHANGE |= {
    "checkpoint_every",
    "eval_every",
    "greedy_eval",
    "threads",
    "save_model",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "activation_checkpointing",
}
# These play no part until the first step.
TRAINING_ONLY = {"steps", "learning_rate", "algorithm", "gae_lambda", "bonuses", "task_weight", "curriculum"}
TRAINING_ONLY |= {
    "resample",
    "max_completions",
    "eval_every",
    "save_model",
    "updates_per_step",
    "difficulties",
}
TRAINING_ONLY |= {"grpo", "scale_rewards", "loss_type", "beta", "num_iterations"}


def start_alike(*headers: dict[str, Any]) -> bool:
    """Whether these runs give the same answers before training."""
    starts = [
        [
            {k: v for k, v in part.items() if k not in TRAINING_ONLY}
            for part in (h["settings"], h["settings"].get("grpo", {}), h["fingerprints"], h["versions"])
        ]
        for h in headers
    ]
    return all(start == starts[0] for start in starts)


def recordable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as the record holds them: plain JSON, and no credentials, since runs get shared."""
    return json.loads(
        to_json(settings), object_hook=lambda part: {k: v for k, v in part.items() if k not in SECRETS}
    )


def check_same_run(header: dict[str, Any], settings: dict[str, Any], fingerprints: dict[str, str]) -> None:
    """Name everything that differs from what the run began with."""
    old, new = (s | s.get("grpo", {}) for s in (header["settings"], settings))
    changes = [
        f"the {name} changed"
        for name, value in fingerprints.items()
        if header["fingerprints"].get(name) != value
    ]
    changes += [
        f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
        for name in sorted({*old, *new} - FREE_TO_CHANGE - {"grpo"})
        if old.get(name) != new.get(name)
    ]
    # A decay, or a warm-up given as a share, is laid out over the number of steps.
    laid_out = (
        "constant" not in new.get("lr_scheduler_type", "constant") or 0 < new.get("warmup_steps", 0) < 1
    )
    if laid_out and old.get("steps") != new.get("steps"):
        changes.append(
            f"steps was {old.get('steps')} and is now {new['steps']}, which shifts the learning rate"
        )
    if changes:
        raise InputError(f"Cannot resume: {'; '.join(changes)}. Restore that, or train into another folder.")


def code_fingerprint(verifier: Any) -> str:
    """Covers a verifier's source, its options, and the constants and helper functions that it uses.

    What the code assigns to or can mutate, such as a counter or a cache, is its state and not its identity.
    """
    return fingerprint(_describe(verifier, frozenset()))


def _describe(thing: Any, seen: frozenset[int]) -> Any:
    if id(thing) in seen:
        return None
    seen |= {id(thing)}
    if isinstance(thing, dict):
        return {str(key): _describe(value, seen) for key, value in thing.items()}
    if isinstance(thing, tuple):
        return [_describe(item, seen) for item in thing]
    if isinstance(thing, FunctionVerifier):
        return _describe(thing.function, seen)
    if isinstance(thing, partial):
        return _describe((thing.func, thing.args, thing.keywords), seen)
    if inspect.ismethod(thing):
        return [_describe(thing.__func__, seen), _describe_object(thing.__self__, seen)]
    if inspect.isfunction(thing):
        return _describe_function(thing, seen)
    if inspect.iscode(thing):
        return [thing.co_code.hex(), thing.co_names, _describe(thing.co_consts, seen)]
    if callable(thing) and not isinstance(thing, type):
        return _describe_object(thing, seen)
    if isinstance(thing, re.Pattern):
        return [thing.pattern, thing.flags]
    return thing if isinstance(thing, str | Number | None) else None


def _describe_object(thing: Any, seen: frozenset[int]) -> list[Any]:
    members = inspect.getmembers(type(thing), inspect.isfunction)
    methods = {name: method for name, method in members if method.__module__ == type(thing).__module__}
    state = _names(
        ("STORE_ATTR",), *(m.__code__ for name, m in methods.items() if not name.endswith("init__"))
    )
    options = {name: value for name, value in getattr(thing, "__dict__", {}).items() if name not in state}
    return [repr(thing) if isinstance(thing, Verifier) else None, _describe((methods, _fixed(options)), seen)]


def _describe_function(function: Any, seen: frozenset[int]) -> list[Any]:
    source = code = function.__code__
    # Source outlives a Python upgrade. But a lambda's is its whole line, and code typed at a prompt has none.
    if code.co_name != "<lambda>":
        with suppress(OSError):
            source = inspect.getsource(function)
    used = {name: function.__globals__.get(name) for name in _names(("LOAD_GLOBAL",), code)}
    used |= inspect.getclosurevars(function).nonlocals
    state = _names(("STORE_GLOBAL", "STORE_DEREF"), code)
    constants = {
        name: value
        for name, value in _fixed(used).items()
        if name not in state and (not inspect.isfunction(value) or value.__module__ == function.__module__)
    }
    return _describe((source, constants, function.__defaults__, function.__kwdefaults__), seen)


def _fixed(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not isinstance(value, dict)}


def _names(operations: tuple[str, ...], *codes: CodeType) -> set[str]:
    """The names that these operations act on, in nested functions and comprehensions too."""
    found = {op.argval for code in codes for op in dis.get_instructions(code) if op.opname in operations}
    nested = [constant for code in codes for constant in code.co_consts if inspect.iscode(constant)]
    return found | _names(operations, *nested) if nested else found
