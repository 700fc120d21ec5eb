"""What makes a run the same run, so that a resume cannot mix two experiments in one record."""

import dis
import inspect
import json
from contextlib import suppress
from functools import partial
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
    "save_model",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "activation_checkpointing",
}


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
    # A decaying learning rate is laid out over the number of steps.
    if old.get("steps") != new.get("steps") and new.get("lr_scheduler_type", "constant") != "constant":
        changes.append(
            f"steps was {old.get('steps')} and is now {new['steps']}, which shifts the learning rate"
        )
    if changes:
        raise InputError(f"Cannot resume: {'; '.join(changes)}. Restore that, or train into another folder.")


def code_fingerprint(verifier: Any) -> str:
    """Covers a verifier's source, its options, and the constants and helper functions that it uses."""
    return fingerprint(_describe(verifier, set()))


def _describe(thing: Any, seen: set[Any]) -> Any:
    if isinstance(thing, FunctionVerifier):
        return _describe(thing.function, seen)
    if isinstance(thing, dict):
        return {str(key): _describe(value, seen) for key, value in thing.items()}
    if isinstance(thing, tuple):
        return [_describe(item, seen) for item in thing]
    if isinstance(thing, partial):
        return _describe((thing.func, thing.args, thing.keywords), seen)
    if inspect.ismethod(thing):
        return _describe((thing.__func__, thing.__self__), seen)
    if inspect.isfunction(thing):
        return None if thing in seen else _describe_function(thing, seen | {thing})
    if isinstance(thing, Verifier):
        return [repr(thing), _describe(type(thing).__call__, seen)]
    if callable(thing):
        return _describe(type(thing).__call__, seen) if inspect.isfunction(type(thing).__call__) else None
    return thing if isinstance(thing, str | int | float | None) else None


def _describe_function(function: Any, seen: set[Any]) -> list[Any]:
    code = function.__code__
    source = repr([code.co_code, code.co_names, _describe(code.co_consts, seen)])
    # Source outlives a Python upgrade. But a lambda's is its whole line, and code typed at a prompt has none.
    if code.co_name != "<lambda>":
        with suppress(OSError):
            source = inspect.getsource(function)
    used = inspect.getclosurevars(function)
    # What the function assigns to or can mutate, such as a counter, is its state and not its identity.
    assigned = {
        op.argval for op in dis.get_instructions(function) if op.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    constants = {
        name: value
        for name, value in {**used.globals, **used.nonlocals}.items()
        if name not in assigned
        and not isinstance(value, dict)
        and (not inspect.isfunction(value) or value.__module__ == function.__module__)
    }
    return [source, _describe((constants, function.__defaults__, function.__kwdefaults__), seen)]
