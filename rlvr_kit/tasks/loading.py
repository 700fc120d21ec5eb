"""`load_tasks`: from a built-in name, a file, a folder, a hub id or rows in memory to a TaskSet."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlvr_kit.errors import InputError
from rlvr_kit.tasks.code_rows import code_task
from rlvr_kit.tasks.files import REFERENCE_COLUMNS, SUFFIXES, Row, find_column, read_rows, require_column
from rlvr_kit.tasks.generators import GENERATORS, generate
from rlvr_kit.tasks.task import Task, TaskSet

PROMPT_COLUMNS = ("prompt", "question", "problem")

HUB_NAMES = {"gsm8k": ("openai/gsm8k", "main"), "openai/gsm8k": ("openai/gsm8k", "main")}


def load_tasks(source: Any, **options: Any) -> TaskSet:
    """Load tasks.

    `source` is a generator's name ("arithmetic"), "gsm8k", a file, a folder with train and test files, a hub
    id, a `datasets.Dataset`, a DataFrame, or a list of Tasks or dicts. Generators take the options
    `difficulty` (1 to 5), `seed` and `size`.
    """
    if isinstance(source, str) and source in GENERATORS:
        return generate(source, **options)
    if options:
        raise InputError(f"Only generated tasks take options, so {', '.join(options)} cannot be used here.")
    if isinstance(source, str | Path):
        tasks = _load_named(source)
    elif isinstance(source, TaskSet):
        tasks = source
    elif isinstance(source, Mapping) and "train" in source:
        tasks = _from_splits(source, "custom")
    elif hasattr(source, "iterrows"):
        tasks = TaskSet(_from_rows(enumerate(source.to_dict("records"), 1), "the table"))
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        tasks = TaskSet(_from_rows(enumerate(source, 1), "the tasks"))
    else:
        raise InputError(f"Cannot load tasks from a {type(source).__name__}. Give a name, a file or a list.")
    if not tasks:
        raise InputError("The task list is empty.")
    return tasks


def reference_from(value: Any) -> Any:
    """The final answer of a worked solution in GSM8K's format. Any other value stays as it is."""
    if isinstance(value, str) and (final := re.search(r"(?:^|\s)####([^#\n]*)\Z", value.rstrip())):
        return final[1].strip()
    return value


def task_from_row(row: Row) -> Task:
    if task := code_task(row):
        return task
    kind = row[column] if (column := find_column(row, ["kind"])) else None
    prompt, reference = require_column(row, PROMPT_COLUMNS), require_column(row, REFERENCE_COLUMNS)
    return Task(prompt, reference_from(reference), kind.strip() if isinstance(kind, str) else "")


def _load_named(source: str | Path) -> TaskSet:
    path = Path(source).expanduser()
    if source in HUB_NAMES and not path.exists():
        return _from_hub(*HUB_NAMES[str(source)])
    if path.is_dir():
        return _from_folder(path)
    if path.exists() or isinstance(source, Path) or path.name.lower().endswith(SUFFIXES):
        return TaskSet(_from_file(path), name=path.name)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return _from_hub(source, None)
    raise InputError(
        f"{source!r} is not a file, a hub id or a built-in name ({', '.join(GENERATORS)}, gsm8k)."
    )


def _from_file(path: Path) -> list[Task]:
    return _from_rows(read_rows(path, PROMPT_COLUMNS).items(), str(path))


def _from_folder(folder: Path) -> TaskSet:
    for suffix in SUFFIXES:
        train, test = folder / f"train{suffix}", folder / f"test{suffix}"
        if train.is_file():
            return TaskSet(_from_file(train), _from_file(test) if test.is_file() else (), folder.name)
    raise InputError(f"The folder {folder} has no train file, such as train.jsonl.")


def _from_hub(hub_id: str, configuration: str | None) -> TaskSet:
    import datasets

    try:
        splits = datasets.load_dataset(hub_id, configuration)
    except (OSError, ValueError) as error:
        raise InputError(f"There is no file {hub_id}, and it did not load from the hub: {error}") from None
    return _from_splits(splits, hub_id)


def _from_splits(splits: Mapping[str, Iterable[Row]], name: str) -> TaskSet:
    if "train" not in splits:
        raise InputError(
            f"{name} has no train split, only {', '.join(splits)}. Pass one of them as a Dataset."
        )
    held_out = splits.get("test") or splits.get("validation") or ()
    return TaskSet(
        _from_rows(enumerate(splits["train"], 1), name), _from_rows(enumerate(held_out, 1), name), name
    )


def _from_rows(rows: Iterable[tuple[int, Any]], where: str) -> list[Task]:
    tasks = []
    for number, row in rows:
        try:
            if not isinstance(row, Task | Mapping):
                raise InputError(f"Expected a Task or a dict, not {row!r}.")
            tasks.append(row if isinstance(row, Task) else task_from_row(row))
        except InputError as error:
            raise InputError(f"Row {number} of {where}: {error}") from None
    return tasks
