"""What GRPO samples from, what its rewards are given, and that `evaluate` and `predict` judge the same text."""

import json
from pathlib import Path

import pytest

from recipes import RunError
from tests.support.commands import answer, command, refusal
from tests.support.runs import reference, train_here
from tests.support.tiny import make_model, write_rows

SAYS = {
    "red": r"\boxed{\frac{1}{3}}",
    "green": r"\boxed{4} no, \boxed{1{,}200}",
    "blue": "<think>\n7\n</think>\n\n8",
    "cat": '<think>\nhm\n</think>\n\n{"k": 1}',
    "dog": "<s>up",
}
ONE_STEP = ["dataset.eval_fraction=0", "train.max_steps=1", "train.num_generations=2", "train.temperature=0.02"]


@pytest.fixture(scope="module")
def parrot(tiny_model, tmp_path_factory):
    """A run that gives those replies."""
    rows = [{"prompt": prompt, "completion": reply} for prompt, reply in SAYS.items()]
    file = write_rows(tmp_path_factory.mktemp("parrot") / "rows.jsonl", rows)
    by_heart = ["adapter=none", "dataset.eval_fraction=0", "train.max_steps=80", "train.learning_rate=5e-3"]
    return reference("sft", f"model.name={tiny_model}", f"dataset.path={file}", *by_heart).folder


def rows_with(**answers):
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    return f"dataset.path={write_rows(Path('rows.jsonl'), rows)}"


def first_reward(model, *overrides):
    return train_here("grpo", f"model.name={model}", *ONE_STEP, "train.max_completion_length=40", *overrides).metrics[
        0
    ]["reward"]


@pytest.mark.parametrize(
    ("reward", "figure", "answers", "share"),
    [
        ("final_number", "final_number_match", {"red": r"\boxed{\frac{1}{2}}", "green": "4", "blue": "7"}, 0),
        ("final_number", "final_number_match", {"red": "1/3", "green": "1200", "blue": "8"}, 1),
        ("exact_match", "exact_match", {"blue": "8", "dog": "<s>up"}, 1),
        ("valid_json", "json_valid", {"cat": '{"k": 1}'}, 1),
    ],
)
def test_a_reward_and_evaluate_judge_a_reply_alike(parrot, reward, figure, answers, share):
    rows = rows_with(**answers)
    assert first_reward(parrot, f"rewards={reward}", rows) == share
    assert answer("evaluate", f"run={parrot}", rows)["metrics"][figure]["tuned"]["value"] == share


def test_a_thought_that_was_cut_short_has_no_answer(parrot):
    assert first_reward(parrot, "rewards=final_number", rows_with(blue="7"), "train.max_completion_length=10") == 0
    assert json.loads(next(Path("runs").glob("*/samples.jsonl")).read_text())["best"]["text"].strip().endswith("7")


def test_predict_puts_the_thought_in_a_column_of_its_own(parrot):
    command("predict", f"run={parrot}", rows_with(blue="8"), "to=out.jsonl")
    assert json.loads(Path("out.jsonl").read_text()) == {
        "prompt": "blue",
        "answer": "8",
        "prediction": "8",
        "reasoning": "7",
    }


def test_references_that_are_no_number_are_counted(parrot):
    arguments = ["recipe=grpo", f"model.name={parrot}", "rewards=final_number", "dataset.eval_fraction=0"]
    rows = rows_with(red="1", green="2", blue="3", cat="4", dog="team_20")
    assert "final_number is not given on 1 of 5 rows" in answer("preview", *arguments, rows)["warnings"][0]
    assert any("are no number: 1 of" in note for note in answer("evaluate", f"run={parrot}", rows)["notes"])
    assert "none of them is a number" in refusal("preview", *arguments, rows_with(dog="team_20"))


FUNCTIONS = """
import sys

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float((data_source, ground_truth, extra_info) == ("sums", "8", {"n": 1}) and "8" in solution_str)}

def no_keywords(prompts, completions):
    return [2.0] * len(completions)

def one_reply(completion, answer):
    return 1.0

def wants_messages(completions, **columns):
    return [len(reply[0]["content"]) for reply in completions]

def leaves(completions):
    sys.exit(0)

def sometimes(completions):
    return [None if at % 2 else 6.0 for at in range(len(completions))]
"""
VERL = {"data_source": "sums", "prompt": [{"role": "user", "content": "blue"}], "solution": [True]}
VERL |= {"reward_model": {"style": "rule", "ground_truth": "8"}, "extra_info": {"n": 1}}


@pytest.fixture
def functions():
    Path("mine.py").write_text(FUNCTIONS)


def test_a_function_gets_what_its_signature_names(parrot, functions):
    rows = f"dataset.path={write_rows(Path('verl.jsonl'), [VERL])}"
    assert first_reward(parrot, "rewards=[mine.py:verl,mine.py:no_keywords,exact_match]", rows) == 1 + 2 + 1


def test_a_signature_that_cannot_be_met_is_refused_before_the_model_loads(parrot, functions):
    told = refusal("grpo", f"model.name={parrot}", rows_with(red="1"), "rewards=mine.py:one_reply")
    assert "takes completion," in told
    assert "def one_reply(completions, **columns)" in told
    assert not Path("runs").exists()


@pytest.mark.parametrize(("name", "told"), [("wants_messages", "replies are text here"), ("leaves", r"sys.exit\(0\)")])
def test_a_function_that_fails_ends_the_run_as_failed(parrot, functions, name, told):
    with pytest.raises(RunError, match=told):
        first_reward(parrot, f"rewards=mine.py:{name}", rows_with(red="1"), "output_dir=run")
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"


def test_a_reply_without_a_reward_is_neither_the_worst_nor_part_of_the_loss(parrot, functions):
    settings = [rows_with(one="1", two="2", three="3"), "dataset.eval_rows=1", "rewards=mine.py:sometimes"]
    run = train_here("grpo", f"model.name={parrot}", *ONE_STEP[1:], "train.max_completion_length=4", *settings)
    assert (run.summary["eval_after"]["loss"], run.summary["eval_after"]["reward"]) == (-6, 6)
    assert json.loads((run.folder / "samples.jsonl").read_text())["worst"]["reward"] == 6


OPENED = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "So: "}]


def test_a_reply_goes_on_from_the_opening_that_its_prompt_gives(tiny_model):
    arguments = ["recipe=grpo", f"model.name={tiny_model}", "rewards=exact_match", "dataset.path=rows.jsonl"]
    write_rows(Path("rows.jsonl"), [{"prompt": OPENED, "answer": "5"}])
    (row,) = answer("preview", *arguments)["rows"]
    assert (row["prompt"], row["reference"]) == ("<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\nSo: ", "5")

    write_rows(Path("rows.jsonl"), [{"messages": OPENED, "answer": "5"}])
    report = answer("preview", *arguments)
    assert report["rows"][0]["reference"] == "5"
    assert "dataset.columns.prompt=messages" in report["warnings"][0]
    assert answer("preview", *arguments, "dataset.columns.prompt=messages")["rows"][0]["prompt"] == row["prompt"]

    write_rows(Path("rows.jsonl"), [{"prompt": OPENED, "goal": 5}])
    assert "needs each row's answer" in refusal("preview", *arguments)


def test_a_prompt_that_has_its_template_can_be_taken_as_it_is(tiny_model):
    prompts = [f"<s><|im_start|>user\n{n}<|im_end|>\n<|im_start|>assistant\n<think>" for n in range(2)]
    rows = write_rows(Path("rows.jsonl"), [VERL | {"prompt": [{"role": "user", "content": one}]} for one in prompts])
    arguments = ["recipe=grpo", f"model.name={tiny_model}", "rewards=exact_match", f"dataset.path={rows}"]
    assert "model.chat_template=as_is" in answer("preview", *arguments)["warnings"][0]
    report = answer("preview", *arguments, "model.chat_template=as_is")
    assert ([(row["prompt"], row["reference"]) for row in report["rows"]], report["warnings"]) == (
        [(one, "8") for one in prompts],
        [],
    )


def test_a_student_without_a_template_takes_its_teachers_and_stops_as_that_does(parrot):
    settings = [f"model.name={make_model(Path('base'), template=None)}", f"teacher.name={parrot}", "adapter=none"]
    settings += [f"dataset.path={write_rows(Path('rows.jsonl'), [{'prompt': 'dog'}])}", "train.max_completion_length=8"]
    train_here("distill", *settings, "train.beta=0", "train.learning_rate=5e-3", "train.max_steps=40", "output_dir=run")
    said = answer("chat", "run=run", "prompt=dog", "max_new_tokens=12")
    assert (said["reply"], said["ended"]) == (SAYS["dog"], True)
