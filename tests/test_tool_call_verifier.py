import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlvr_kit as rk

verify = rk.ToolCallVerifier()
SEOUL = {"name": "weather", "arguments": {"city": "Seoul", "days": 1}}
AS_JSON, AS_PYTHON = json.dumps(SEOUL), 'weather(city="Seoul", days=1)'


def notations(calls):
    openai = [
        {"id": "1", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
        for call in calls
    ]
    python = [f"{c['name']}({', '.join(f'{k}={v!r}' for k, v in c['arguments'].items())})" for c in calls]
    return [
        "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls),
        json.dumps({"role": "assistant", "content": None, "tool_calls": openai}),
        json.dumps(calls),
        "\n".join(python),
        f"[{', '.join(python)}]",
        "\n".join(f"print(default_api.{call})" for call in python),
        "".join(f"<function={c['name']}>{json.dumps(c['arguments'])}</function>" for c in calls),
    ]


@pytest.mark.parametrize(
    ("completion", "score", "reason"),
    [
        (f"I'll check the item(s) with `{AS_PYTHON}` now.", 1, "correct"),
        ("```python\nweather(\n  days=1.0,\n  city='Seoul',\n)\n```", 1, "correct"),
        (f"Calling {AS_PYTHON}: <tool_call>{AS_JSON}</tool_call>", 1, "correct"),
        (f"<tool_call>{AS_PYTHON}</tool_call>", 1, "correct"),
        (f"<think>clock()</think>```json\n{AS_JSON}\n```", 1, "correct"),
        (AS_JSON.replace("arguments", "parameters"), 1, "correct"),
        (json.dumps({"choices": [{"message": {"function_call": SEOUL}}]}), 1, "correct"),
        (f"{AS_PYTHON}; delete_all()", 0.5, "partial"),
        (f"{AS_PYTHON}\ndelete('a')", 0.5, "partial"),
        (f"functions.{AS_PYTHON}", 1, "correct"),
        (f"os.{AS_PYTHON}", 0, "mismatch"),
        (f"{AS_PYTHON}\n<tool_call>{AS_JSON}</tool_call> Later I may use clock().", 1, "correct"),
        (f"<tool_call>{AS_JSON}</tool_call>\ndelete(path='a')", 0.5, "partial"),
        (f"<tool_call>{AS_JSON}</tool_call>{AS_JSON.replace('Seoul', 'Rome')}", 0.5, "partial"),
        (f"{AS_JSON} {AS_JSON}", 0.5, "partial"),
        ('weather(city="Seoul", days=True)', 0, "mismatch"),
        ('weather(city="Seoul", days="1")', 0, "mismatch"),
        ('weather(city="seoul", days=1)', 0, "mismatch"),
        ('weather(city="Seoul", days=1, unit=null)', 0, "mismatch"),
        ('weather("Seoul", 1)', 0, "mismatch"),
        ('weather(city="Rome", city="Seoul", days=1)', 0, "hedged"),
        ('weather(city="Seoul", days=2 - 1)', 0, "malformed"),
        (f"weather(city='Seoul', days={'-' * 50_000}1)", 0, "malformed"),
        (f"<tool_call>{AS_JSON}", 0, "malformed"),
        (f"[{AS_JSON}", 0, "malformed"),
        ('{"name": "weather", "arguments": "{\\"city"}', 0, "malformed"),
        (f"<think>{AS_PYTHON}</think>It is sunny.", 0, "no_answer"),
        (f"I will not call {AS_PYTHON}.", 0, "no_answer"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_reading_and_scoring(completion, score, reason):
    verdict = verify(completion, [SEOUL])
    assert (verdict.score, verdict.reason) == (score, reason)


def test_a_parameter_may_be_a_python_keyword():
    reference = [{"name": "bank.convert", "arguments": {"from": "a, b=c", "round": True}}]
    assert verify('bank.convert(from="a, b=c", round=true)', reference).correct


def test_tags_inside_bare_json_are_content():
    reference = [{"name": "note", "arguments": {"text": "<think> <answer> <tool_call>"}}]
    assert verify(json.dumps(reference), reference).correct


def test_a_block_tag_inside_an_argument_is_content():
    reference = [{"name": "note", "arguments": {"text": "a) </tool_call> g(y=1)"}}]
    assert verify(f"<tool_call>{json.dumps(reference[0])}</tool_call>", reference).correct
    assert verify('note(text="a) </tool_call> g(y=1)")', reference).correct


def test_call_nothing():
    for reply in [
        "Hello!",
        "Apple(s)",
        "[]",
        "Well, sqrt(4) is 2, and f(x) isn't (yet) known.",
        '{"name": "Ada", "age": 3}',
    ]:
        assert verify(reply, []).correct, reply
    for reply in [
        *notations([SEOUL]),
        "",
        "...",
        "<tool_call>{",
        "<tool_call></tool_call>",
        AS_PYTHON[:-1],
        "now()",
        "print(add(1, 2))",
        "<function=now><parameter=zone>UTC</parameter></function>",
        "add(1, 2).",
        "I will try weather('Seoul') now",
    ]:
        assert verify(reply, []).score == 0, reply


def test_order_and_detail():
    reference = [{"name": "a"}, {"name": "b"}]
    assert verify("b()\na()", reference).correct
    swapped = rk.ToolCallVerifier(ordered=True)("b()\na()", reference)
    assert (swapped.score, swapped.detail) == (0.5, "The order is wrong.")
    wrong = verify("a()\nc()", reference)
    assert (wrong.score, wrong.detail) == (1 / 3, "Wanted but not made: b(). Extra: c.")


@pytest.mark.parametrize(
    "reference", [None, "weather", [{"arguments": {}}], [{"name": "a", "arguments": [1]}], {}]
)
def test_a_bad_reference_is_an_error(reference):
    with pytest.raises(rk.BadReferenceError):
        verify("", reference)


texts = st.text().filter(lambda text: "<" not in text)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
arguments = st.dictionaries(st.sampled_from(["a", "from", "도시"]), values, min_size=1)
calls = st.lists(
    st.fixed_dictionaries({"name": st.sampled_from("fg"), "arguments": arguments}), min_size=1, max_size=4
)


@given(calls, st.booleans(), st.randoms(use_true_random=True))
def test_the_reference_scores_one_and_each_corrupted_argument_costs(reference, ordered, rng):
    verifier, answer = rk.ToolCallVerifier(ordered=ordered), copy.deepcopy(reference)
    assert all(verifier(text, reference).correct for text in notations(reference))
    for spoilt, call in enumerate(rng.sample(answer, len(answer)), 1):
        call["arguments"][rng.choice(list(call["arguments"]))] = "spoilt"
        scores = {verifier(text, reference).score for text in notations(answer)}
        assert scores == {(len(answer) - spoilt) / len(answer)}


@pytest.fixture
def running(tmp_path):
    def power(base, exponent=2):
        print("noise on the pipe")
        return base**exponent

    async def capital(country):
        return {"korea": "Seoul"}.get(country.lower())

    def crash(really):
        return os._exit(3) if really else 0

    def save(file):
        (tmp_path / file).touch()

    return rk.ToolCallVerifier(
        tools=[power, capital, crash, save],
        compare="results",
        side_effect_free=["power", "capital", "crash"],
        timeout=0.5,
    )


def call(name, **arguments):
    return [{"name": name, "arguments": arguments}]


def test_results_are_compared(running):
    sixteen = call("power", base=2, exponent=4)
    replies = ["power(4)", "power(base=256, exponent=0.5)", "power(5)", "power('a')", "power(x=1)"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda reply: running(reply, sixteen).score, replies)) == [1, 1, 0, 0, 0]
    assert "TypeError" in running("power('a')", sixteen).detail
    assert running("capital('KOREA')", call("capital", country="Korea")).correct
    assert not running("capital('Oz')", call("capital", country="Atlantis")).correct
    assert copy.deepcopy(running)("power(4)", sixteen).correct


def test_a_tool_that_hangs_or_crashes_costs_only_its_own_answer(running):
    assert running("power(9, 999999999)", call("power", base=3)).reason == "timeout"
    assert running("crash(True)", call("crash", really=False)).score == 0
    assert running("power(-3)", call("power", base=3)).correct


def test_nothing_undeclared_is_ever_run(running, tmp_path):
    assert running("save('a')", call("save", file="a")).correct
    assert verify(f"weather(city=open({str(tmp_path / 'b')!r}, 'w'))", [SEOUL]).reason == "malformed"
    assert not list(tmp_path.iterdir())


def test_signatures_name_positional_arguments_without_running_anything():
    def weather(city, days=1):
        raise AssertionError

    assert rk.ToolCallVerifier(tools=[weather])('weather("Seoul")', [SEOUL]).correct


def test_a_reference_that_cannot_run_is_an_error(running):
    for reference in [call("power", base="a"), call("power"), call("unknown")]:
        with pytest.raises(rk.BadReferenceError):
            running.check_reference(reference)


@pytest.mark.parametrize(
    "options",
    [{"compare": "results", "tools": [abs]}, {"side_effect_free": ["abs"]}, {"tools": [1]}, {"compare": "x"}],
)
def test_bad_options(options):
    with pytest.raises(rk.InputError):
        rk.ToolCallVerifier(**options)
