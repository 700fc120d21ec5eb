"""The command line: a thin layer over the library's calls."""

import argparse
import importlib
import io
import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import rlvr_kit as rk
from rlvr_kit.errors import InputError, TrainingError, VerifierError
from rlvr_kit.training.settings import Settings
from rlvr_kit.verifiers.base import Verifier, as_verifier

VERIFIERS = {
    "math": "MathVerifier",
    "code": "CodeVerifier",
    "format": "FormatVerifier",
    "fields": "FieldVerifier",
    "tool_calls": "ToolCallVerifier",
    "constraints": "ConstraintVerifier",
}
VERIFIER_OF_TASKS = {"coding": "code"} | {name: name for name in VERIFIERS}
VERIFIER_HELP = f"{', '.join(VERIFIERS)}, or your own as module:name"
# Settings that are dicts take their flag once for each entry.
ASSIGNMENTS = {"bonuses": ("--bonus", "NAME=WEIGHT"), "grpo": ("--grpo", "NAME=VALUE")}
DISAGREEMENTS_SHOWN = 20


def main(arguments: list[str] | None = None) -> int:
    """Exits with 1 if `grade` disagrees with its file, 2 on an error, and 130 when interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # On Windows, redirected output is not UTF-8.
    parser = _parser()
    options, others = parser.parse_known_args(arguments)
    try:
        if options.command == "lab":
            return _lab(others)
        if others:
            parser.error(f"unrecognized arguments: {' '.join(others)}")
        return _train(vars(options)) if options.command == "train" else _grade(options)
    except (InputError, TrainingError, VerifierError) as error:
        print(f"rlvr-kit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`.
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlvr-kit", description="Reinforcement learning with verifiable rewards."
    )
    parser.add_argument("--version", action="version", version=f"rlvr-kit {rk.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "lab",
        help="copy the notebooks into a folder, and open them in JupyterLab",
        usage="rlvr-kit lab [FOLDER] [options of JupyterLab]",
        description="FOLDER is by default rlvr-kit-notebooks, or a checkout's notebooks/. Edits are kept.",
    )

    train = commands.add_parser(
        "train", help="train a model by GRPO", epilog="Settings left out are picked and printed."
    )
    train.add_argument(
        "tasks",
        nargs="?",
        help="a built-in name, a file or a hub id (default: arithmetic, or gsm8k on a GPU)",
    )
    train.add_argument("--verifier", help=f"{VERIFIER_HELP} (default: that of the built-in tasks, or math)")
    train.add_argument("--out", help="the run's folder (default: a fresh one under runs/)")
    train.add_argument(
        "--eval-tasks", help="held-out tasks (default: the source's own, or a part of the tasks)"
    )
    train.add_argument("--difficulty", type=int, help="of built-in tasks, from 1 to 5")
    train.add_argument("--resume", action="store_true", help="continue the run in --out")
    for setting in fields(Settings):
        flag, reading = "--" + setting.name.replace("_", "-"), dict[str, Any]()
        kind = setting.metadata.get("flag") or (*get_args(setting.type), setting.type)[0]
        if setting.name in ASSIGNMENTS:
            flag, reading["metavar"] = ASSIGNMENTS[setting.name]
            reading["action"] = "append"
        else:
            reading |= {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        train.add_argument(
            flag, dest=setting.name, help=setting.metadata["help"].replace("%", "%%"), **reading
        )

    grade = commands.add_parser("grade", help="grade a file of completions")
    grade.add_argument(
        "file", help="with columns completion and reference; optional: prompt, truncated, correct"
    )
    grade.add_argument("--verifier", default="math", help=f"{VERIFIER_HELP} (default: math)")
    grade.add_argument("--out", help="write the verdicts to this folder, as a run")
    return parser


def _lab(arguments: list[str]) -> int:
    from rlvr_kit.course.lab import open_lab

    # Only a first argument is the folder: in `lab --port 8890` the number is JupyterLab's.
    folder = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    open_lab(folder, arguments)
    return 0


def _train(options: dict[str, Any]) -> int:
    options = {name: value for name, value in options.items() if value is not None and name != "command"}
    options |= _assigned("grpo", options.pop("grpo", []), _json_or_text)
    if "bonuses" in options:
        options["bonuses"] = _assigned("bonuses", options["bonuses"], float)
    if (source := options.pop("tasks", None)) is None:
        from rlvr_kit.training.presets import pick_tasks

        source = pick_tasks(Settings.parse(model=options.get("model"), device=options.get("device")))
    tasks = rk.load_tasks(
        source, **({"difficulty": options.pop("difficulty")} if "difficulty" in options else {})
    )
    rk.train(
        tasks, _verifier(options.pop("verifier", VERIFIER_OF_TASKS.get(tasks[0].kind, "math"))), **options
    )
    return 0


def _assigned(setting: str, assignments: list[str], read: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return {name: read(text) for name, text in (assignment.split("=", 1) for assignment in assignments)}
    except ValueError:
        flag, form = ASSIGNMENTS[setting]
        raise InputError(f"{flag} takes {form}, not {' '.join(assignments)!r}.") from None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _grade(options: argparse.Namespace) -> int:
    from rlvr_kit.runs.grade_file import grade_file, save_as_run
    from rlvr_kit.runs.writer import check_unused

    check_unused(options.out)
    verifier = _verifier(options.verifier)
    graded = grade_file(options.file, verifier)
    correct = sum(row.rollout["correct"] for row in graded)
    print(f"{correct:,} of {len(graded):,} are correct ({correct / len(graded):.1%}), by {verifier!r}.")
    for reason, count in Counter(row.rollout["reason"] for row in graded).most_common():
        print(f"{count:>9,}  {reason}")
    if options.out:
        save_as_run(graded, options.out, {"file": Path(options.file).name, "verifier": repr(verifier)})
        print(f"The run is in {options.out}.")

    labelled = [row for row in graded if row.expected is not None]
    wrong = [row for row in labelled if row.expected != row.rollout["correct"]]
    if labelled:
        print(
            f"The verifier disagrees with {len(wrong):,} of {len(labelled):,} labels in the `correct` column."
        )
    for row in wrong[:DISAGREEMENTS_SHOWN]:
        fault = "false negative" if row.expected else "false positive"
        print(
            f"  Row {row.number}, {fault}: {row.rollout['completion'][-80:]!r} "
            f"against {row.task.reference!r:.80} ({row.rollout['reason']})"
        )
    return 1 if wrong else 0


def _verifier(name: str) -> Verifier:
    if name in VERIFIERS:
        return getattr(rk, VERIFIERS[name])()
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise InputError(f"--verifier must be {VERIFIER_HELP}, not {name!r}.")
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(module).parent))
        module = Path(module).stem
    sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot load the verifier {name}: {error}") from None
    return as_verifier(found() if isinstance(found, type) else found)
