"""Grades HumanEval's solutions with CodeVerifier and with its peers, in one run, each on every core.

    pip install --no-deps evalplus==0.3.1 human-eval==1.0.3
    python benchmarks/code_grading.py HumanEval.jsonl.gz

`--leaks 10000` instead grades that many answers, some hostile, and prints what the workers hold.
"""

import argparse
import copy
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil

import rlvr_kit as rk

CORES = len(os.sched_getaffinity(0))
HOSTILE = [
    "import os\nos._exit(0)",
    "import os\nos.fork()",
    "import os\nos.kill(os.getpid(), 9)",
    "import ctypes\nctypes.string_at(0)",
    "import os\nos.write(3, b'\\0\\0\\0\\2[]')",
    "import os\nos.makedirs('a/b/c', 0)\nopen('left', 'w').write('x' * 10**5)",
    "files = [open(f'{n}', 'w') for n in range(100)]",
    "import threading, time\nthreading.Thread(target=time.sleep, args=[60]).start()",
    "import socket\nsocket.socket()",
    "memory = bytearray(2**30)",
    "print('x' * 10**6)",
    "def broken(:",
]


def program(row):
    return row["prompt"] + row["canonical_solution"]


def with_cases(row):
    """evalplus takes inputs and expected outputs rather than asserts, so record those of the same tests."""
    names, cases = {}, []
    exec(program(row) + row["test"], names)

    def record(*arguments):
        inputs = copy.deepcopy(list(arguments))
        cases.append((inputs, names[row["entry_point"]](*arguments)))
        return cases[-1][1]

    names["check"](record)
    return row | {"cases": cases}


def by_evalplus(row):
    from evalplus.eval import untrusted_check

    inputs, expected = zip(*row["cases"], strict=True)
    # Its "humaneval" mode has a special check for one task, which fails that task's own solution.
    status, _ = untrusted_check(
        "", program(row), inputs, row["entry_point"], expected, 0, [0.1] * len(inputs)
    )
    return status == "pass"


def by_human_eval(row):
    from human_eval.execution import check_correctness

    return check_correctness(row, row["canonical_solution"], 3.0)["passed"]


def by_fresh_python(row):
    source = f"{program(row)}{row['test']}\ncheck({row['entry_point']})"
    return not subprocess.run(
        [sys.executable, "-I", "-c", source], capture_output=True, timeout=10
    ).returncode


def compare(rows, rounds, slow_peers):
    """Rounds alternate between graders. Pools start before the clock does."""
    solutions, cased = [row["canonical_solution"] for row in rows], list(map(with_cases, rows))
    with (
        ProcessPoolExecutor(CORES) as processes,
        ThreadPoolExecutor(CORES) as threads,
        rk.CodeVerifier() as verifier,
    ):

        def ours(references):
            return [verdict.correct for verdict in verifier.batch(solutions, references)]

        def unseen():
            return [row | {"test": f"{row['test']}\n# {time.time()}"} for row in rows]

        graders = {
            "evalplus": lambda: processes.map(by_evalplus, cased),
            "python -I": lambda: threads.map(by_fresh_python, rows),
            "CodeVerifier, new tests": lambda: ours(unseen()),
            "CodeVerifier, tests seen before": lambda: ours(rows),
        } | ({"human-eval": lambda: threads.map(by_human_eval, rows)} if slow_peers else {})
        list(processes.map(by_evalplus, cased[: 2 * CORES]))
        ours(rows)
        rates, passed = {name: [] for name in graders}, {}
        for _ in range(rounds):
            for name, grader in graders.items():
                start = time.perf_counter()
                passed[name] = sum(grader())
                rates[name].append(len(rows) / (time.perf_counter() - start))
        print(f"\nParent: {psutil.Process().memory_info().rss / 2**20:,.0f} MB. Sandbox: {verifier.level}.")
    median = {name: statistics.median(values) for name, values in rates.items()}
    for name, rate in median.items():
        spread = f"({min(rates[name]):.0f} to {max(rates[name]):.0f})"
        ratios = ", ".join(f"{rate / median[peer]:.2f}x {peer}" for peer in ("evalplus", "python -I"))
        print(f"{name:32} {passed[name]} passed, {rate:.0f} a second {spread}, {ratios}")


def held(folder):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "processes": len(family),
        "descriptors": sum(process.num_fds() for process in family),
        "files": len(list(Path(folder).rglob("*"))),
        "MB": round(sum(process.memory_info().rss for process in family) / 2**20, 1),
    }


def leaks(rows, count, isolation):
    """One answer in ten is hostile, and one in 500 never ends."""
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        with rk.CodeVerifier(timeout=0.5, isolation=isolation) as verifier:
            wrong = 0
            for start in range(0, count, 500):
                numbers = range(start, start + 500)
                references = [rows[n % len(rows)] for n in numbers]
                answers = [row["canonical_solution"] for row in references]
                answers[::10] = [HOSTILE[n // 10 % len(HOSTILE)] for n in numbers[::10]]
                answers[0] = "while True: pass"
                verdicts = verifier.batch(answers, references)
                wrong += sum(v.score != bool(n % 10) for n, v in zip(numbers, verdicts, strict=True))
                if numbers.stop in (1000, count // 2, count):
                    time.sleep(0.1)
                    print(f"After {numbers.stop:,}: {wrong} wrong verdicts, {held(tempfile.tempdir)}")
        print(f"After closing: {held(tempfile.tempdir)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("humaneval")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--leaks", type=int)
    parser.add_argument("--isolation", help="the level of sandbox for --leaks")
    options = parser.parse_args()
    with gzip.open(options.humaneval, "rt", encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    if options.leaks:
        leaks(rows, options.leaks, options.isolation)
        return
    compare(rows, options.rounds, slow_peers=True)
    ballast = b"x" * 2**30
    compare(rows, options.rounds, slow_peers=False)
    del ballast


if __name__ == "__main__":
    main()
