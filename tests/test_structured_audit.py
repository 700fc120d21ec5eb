import json
import re

import pytest

import rlvr_kit as rk


def naive_format(completion, reference):
    return (
        bool(re.search(reference["pattern"], completion)) if "pattern" in reference else completion[:1] == "{"
    )


def naive_fields(completion, reference):
    return all(f'"{key}": {json.dumps(value)}' in completion for key, value in reference.items())


def naive_calls(completion, reference):
    return all(json.dumps(call) in completion for call in reference)


def naive_constraints(completion, reference):
    return all(
        len(completion.split()) <= one.get("count", 999) and one.get("phrase", "") in completion
        for one in reference
    )


@pytest.mark.parametrize(
    ("kind", "ours", "naive", "unfair_to", "fooled_by"),
    [
        ("format", rk.FormatVerifier(), naive_format, "code fence", "empty content"),
        ("fields", rk.FieldVerifier(), naive_fields, "number and date notation", "invented field"),
        ("tool_calls", rk.ToolCallVerifier(), naive_calls, "OpenAI style", "extra call"),
        ("constraints", rk.ConstraintVerifier(), naive_constraints, "case and spacing", "not a deadline"),
    ],
)
def test_the_audit_exposes_a_naive_verifier_and_passes_ours(kind, ours, naive, unfair_to, fooled_by):
    tasks = [task for level in (1, 2, 5) for task in rk.load_tasks(kind, difficulty=level, size=20)]
    report = rk.audit(ours, tasks)
    assert report.passed, report
    assert {case.task_id for case in report.cases if case.correct} == {task.id for task in tasks}
    report = rk.audit(naive, [rk.Task(task.prompt, task.reference) for task in tasks])
    assert unfair_to in {case.kind for case in report.false_negatives}
    assert fooled_by in {case.kind for case in report.false_positives}


def stated(**settings):
    return [
        {"kind": kind, "count" if isinstance(value, int) else "phrase": value}
        for kind, value in settings.items()
    ]


SCHEMA = {
    "$defs": {
        "item": {"properties": {"n": {"type": "integer", "minimum": 1}, "sku": {"pattern": r"^[A-Z]\d+$"}}}
    },
    "properties": {"items": {"type": "array", "items": {"$ref": "#/$defs/item"}}, "size": {"enum": ["S"]}},
}


@pytest.mark.parametrize(
    ("verifier", "reference"),
    [
        (rk.FormatVerifier(pattern=r"<think>(.*?)</think>\s*<answer>([^<]+)</answer>"), None),
        (rk.FormatVerifier(pattern=r"(?:yes|no): (\w*)", allow_empty=True), "unused"),
        (rk.FormatVerifier(schema=SCHEMA), None),
        (rk.FieldVerifier(), '{"a": {"b": [1.5, true, null]}, "day": "2024-03-05", "none": []}'),
        (rk.FieldVerifier(ordered=True), ["a", "b"]),
        (rk.ToolCallVerifier(ordered=True), [{"name": "a.b", "arguments": {"from": [True]}}, {"name": "c"}]),
        (
            rk.ConstraintVerifier(),
            stated(exact_words=30, exact_bullets=3, exact_paragraphs=2, ends_with="Bye"),
        ),
        (rk.ConstraintVerifier(), stated(min_sentences=2, max_sentences=3, excludes="so sorry")),
    ],
)
def test_tasks_of_ones_own_are_probed_both_ways(verifier, reference):
    report = rk.audit(verifier, [rk.Task("Do it.", reference)])
    assert report.passed, report
    assert {case.correct for case in report.cases} == {True, False}
