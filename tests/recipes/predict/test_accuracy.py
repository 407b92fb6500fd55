"""The accuracy that `predict` gives for rows with references, held to `evaluate`'s."""

import json
from pathlib import Path

import pytest

from recipes.config.compose import compose
from recipes.evaluate.intervals import Sample
from recipes.inference.generation import Reply
from recipes.inference.responder import Responder
from recipes.predict import accuracy, inputs
from recipes.predict.references import ReferenceReader
from tests.support.commands import answer, command
from tests.support.runs import reference
from tests.support.tiny import EXAMPLES, words, write_rows

pytestmark = pytest.mark.quick
TICKETS = [{"body": f"{n} {words(n, 2)}", "team": ("sun", "sun moon", "cat")[n % 3]} for n in range(60)]


@pytest.fixture(scope="module")
def labels(tiny_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("rows") / "tickets.jsonl", TICKETS[:30])
    columns = ["dataset.prompt=Sort: {body}", "dataset.completion={team}", "dataset.eval_rows=6"]
    return reference("sft", f"model.name={tiny_model}", f"dataset.path={rows}", *columns, "train.max_steps=4").folder


@pytest.fixture
def free(small_run):
    return reference("sft", *small_run["sft"]).folder


def arguments(run, rows):
    return f"run={run}", f"dataset.path={write_rows(Path('in.jsonl'), rows)}"


def test_labels_get_the_accuracy_and_the_count_of_seen_rows_that_evaluate_gives(labels):
    evaluated = answer("evaluate", *arguments(labels, TICKETS), "generate=all")
    printed, said = command("predict", *arguments(labels, TICKETS), "to=out.jsonl", "json=true")

    measured = json.loads(printed)["accuracy"]
    expected = evaluated["metrics"]["accuracy"]["tuned"]
    assert {key: measured[key] for key in expected} == pytest.approx(expected)
    assert (measured["rows"], measured["rows_seen"], measured["unseen"]["rows"]) == (60, evaluated["rows_seen"], 36)
    assert f"Accuracy: {expected['value']:.1%}  (95% interval {expected['low']:.1%}" in said
    assert "trained on the prompts of 24 of these 60 rows" in said


def test_a_repeated_prompt_counts_in_the_accuracy_but_does_not_narrow_its_interval(labels):
    measured = answer("predict", *arguments(labels, TICKETS[30:] * 4), "to=out.jsonl")["accuracy"]
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    expected = Sample([row["body"] for row in rows]).wilson([row["prediction"] == row["team"] for row in rows])
    assert [measured[key] for key in ("value", "low", "high")] == pytest.approx(list(vars(expected).values()))
    assert (measured["rows"], measured["rows_seen"], measured["unseen"]) == (120, 0, None)


def test_rows_without_a_reference_or_an_answer_are_left_out_and_counted(labels):
    rows = [*TICKETS[30:33], {"body": "red", "team": ""}, {"body": "", "team": "cat"}, {"body": "x", "team": "owl"}]
    measured = answer("predict", *arguments(labels, rows), "to=out.jsonl")["accuracy"]
    assert measured["rows"] == 4
    assert measured["notes"] == [
        "rows that were not graded, for want of an answer or of a reference: 2",
        "references that are none of the run's labels count as wrong, such as 'owl'",
    ]
    assert answer("predict", *arguments(labels, [{"body": "red"}]), "to=bare.jsonl")["accuracy"] is None


def call(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("reply", "right", "wrong", "label"),
    [
        ('{"a": 1, "b": 2}', '{"b": 2.0, "a": 1}', '{"a": 1, "b": 3}', "right in every field"),
        (
            "The answer is 1,200.",
            "It is 12 times 100.\n#### 1200",
            "It is 12 times 10.\n#### 120",
            "final-number match",
        ),
        ("<think>hm</think>red  cat", "<think>so</think>red cat", "blue cat", "accuracy"),
        (
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
            call("Oslo"),
            call("Rome"),
            "right tool and arguments",
        ),
    ],
    ids=["json", "number", "thought", "call"],
)
def test_each_kind_of_reference_is_graded_in_its_own_way(free, reply, right, wrong, label, monkeypatch):
    monkeypatch.setattr(Responder, "replies", lambda self, model, prompts, **_: [Reply(reply, True) for _ in prompts])
    monkeypatch.setattr(inputs, "WINDOW", 4)
    monkeypatch.setattr(accuracy, "_ROWS_SAMPLED", 7)
    rows = []
    for number, expected in enumerate([right] * 9 + [wrong] * 4):
        if isinstance(expected, str):
            expected = {"role": "assistant", "content": expected}
        rows.append({"messages": [{"role": "user", "content": f"{number} red"}, expected]})
    measured = answer("predict", *arguments(free, rows), "to=out.jsonl")["accuracy"]
    assert (measured["label"], measured["value"], measured["rows"]) == (label, 9 / 13, 13)


def test_free_replies_get_no_accuracy_and_a_note_says_why(free):
    rows = [row | {"completion": words(number, 9)} for number, row in enumerate(EXAMPLES)]
    printed, said = command("predict", *arguments(free, rows), "to=out.jsonl", "max_new_tokens=2", "json=true")
    assert json.loads(printed)["accuracy"] is None
    assert "these references can be put in other words" in said


@pytest.mark.parametrize(
    ("recipe", "row", "expected"),
    [
        ("grpo", {"prompt": "a", "solution": "long", "answer": "4"}, "4"),
        ("grpo", {"question": "a", "answer": "long", "ground_truth": "4"}, "4"),
        ("kto", {"prompt": "a", "completion": "bad", "label": 0}, None),
        ("kto", {"prompt": "a", "completion": "good", "label": 1}, "good"),
        ("dpo", {"prompt": "a", "chosen": "good", "rejected": "bad"}, "good"),
        ("dpo", {"prompt": "a", "completion": "good"}, "good"),
    ],
)
def test_the_reference_is_the_one_that_the_runs_recipe_reads(recipe, row, expected):
    reference = ReferenceReader(compose("sft", names_data=True).dataset, recipe).read(row)
    assert (reference and reference["content"]) == expected
