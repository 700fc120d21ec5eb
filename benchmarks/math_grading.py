"""Measures MathVerifier beside math-verify: errors and speed on labelled rows, and the worst hostile answer.

    pip install -e ".[bench]"
    python benchmarks/math_grading.py [FILE ...]

Each file is JSON Lines with `completion`, `reference`, `correct` and `kind`; the default is the project's own
cases. A hostile row has `parts` in place of `completion`: pairs of a text and how often it repeats.
Each verifier grades each group of rows in a new process, so no cache is warm. Imports are timed apart.
"""

import argparse
import json
import logging
import tempfile
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Grader = Callable[[str, str], bool]
OWN_CASES = Path(__file__).parents[1] / "data" / "math_cases.jsonl"
LARGE_KIND = 400
"""A kind with this many rows is measured apart from the rest of its file."""


def rlvr_kit() -> Grader:
    from rlvr_kit import MathVerifier

    verifier = MathVerifier()
    return lambda completion, reference: verifier(completion, reference).correct


def math_verify() -> Grader:
    from math_verify import parse, verify

    logging.disable()
    return lambda completion, reference: verify(parse(f"${reference}$"), parse(completion))


def measure(load: Callable[[], Grader], rows: list[Row]) -> tuple[int, int, float, float]:
    """False negatives, false positives, gradings a CPU-second, and the CPU seconds spent on imports."""
    start = time.process_time()
    grade = load()
    loaded = time.process_time()
    verdicts = [grade(row["completion"], row["reference"]) for row in rows]
    speed = len(rows) / (time.process_time() - loaded)
    missed = [
        row["correct"] for row, verdict in zip(rows, verdicts, strict=True) if verdict != row["correct"]
    ]
    return missed.count(True), missed.count(False), speed, loaded - start


def measure_hostile(rows: list[Row]) -> str:
    grade, seconds, peaks, wrong = rlvr_kit(), [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            completion = "".join(text * times for text, times in row["parts"]).replace("{DIR}", folder)
            start = time.perf_counter()
            wrong += grade(completion, row["reference"]) != row["correct"]
            seconds.append(time.perf_counter() - start)
            tracemalloc.start()  # Tracing is slow, so it gets a grading of its own.
            grade(completion, row["reference"])
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        made = len(list(Path(folder).iterdir()))
    return (
        f"{len(rows)} hostile rows: {wrong} misjudged, {made} files made, "
        f"slowest {max(seconds) * 1000:.0f} ms, peak {max(peaks) / 1e6:.1f} MB"
    )


def read_groups(paths: list[Path]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for path in paths:
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
        kinds = [row["kind"] for row in rows]
        large = {kind for kind in set(kinds) if kinds.count(kind) >= LARGE_KIND}
        for row in rows:
            groups[row["kind"] if row["kind"] in large else path.stem].append(row)
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=[OWN_CASES])
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for name, rows in read_groups(parser.parse_args().files).items():
            if "parts" in rows[0]:
                print(fresh.submit(measure_hostile, rows).result())
                continue
            right = sum(row["correct"] for row in rows)
            print(f"{name}: {right:,} right and {len(rows) - right:,} wrong answers")
            speeds = []
            for load in (rlvr_kit, math_verify):
                negatives, positives, speed, imports = fresh.submit(measure, load, rows).result()
                speeds.append(speed)
                print(
                    f"  {load.__name__:12} FN {negatives:3}  FP {positives:3}  "
                    f"{speed:7,.0f} a CPU-second  import {imports:.2f} s"
                )
            print(f"  {speeds[0] / speeds[1]:.0f} times as fast")


if __name__ == "__main__":
    main()
