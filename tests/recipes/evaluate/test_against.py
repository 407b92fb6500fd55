"""`evaluate` with `against=`, `metric=` and `tasks=`, and on calls of tools."""

import json
from pathlib import Path

import pytest

from tests.support.commands import answer, command, refusal
from tests.support.runs import train_here
from tests.support.tiny import EXAMPLES, make_model, words, write_rows

LEARNS = ["train.max_steps=12", "train.learning_rate=3e-3"]


@pytest.fixture
def rows(tiny_model):
    many = [{"prompt": f"{n} {words(n, 2)}", "completion": words(n, 1 + n % 5)} for n in range(60)]
    return [f"model.name={tiny_model}", f"dataset.path={write_rows(Path('rows.jsonl'), many)}", "dataset.eval_rows=20"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("other", ["adapter=none", "dataset.system_prompt=Be brief."])
def test_a_run_takes_the_base_models_place_with_its_own_scores(rows, other):
    trained = train_here("sft", *rows, *LEARNS, "output_dir=a")
    barely = train_here("sft", *rows, "train.max_steps=1", other, "output_dir=b")
    found = answer("evaluate", "run=a", "against=b", "max_new_tokens=3")
    for side, run in (("base", barely), ("tuned", trained)):
        assert found["metrics"]["loss"][side]["value"] == pytest.approx(run.summary["eval_after"]["loss"], abs=1e-4)
        assert found["metrics"]["drift"][side]["value"] == pytest.approx(run.summary["drift"], abs=1e-4)
    assert (found["rows"], found["metrics"]["loss"]["verdict"]) == (20, "better")
    assert found["differences"]["train.max_steps"] == [1, 12]
    assert "train.seed" not in found["differences"]
    assert "train.max_steps" in Path("a/report.html").read_text()


def test_rows_that_either_run_was_trained_on_are_left_out(rows):
    train_here("sft", *rows, "train.max_steps=1", "output_dir=a")
    train_here("sft", *rows, "train.max_steps=1", "dataset.seed=1", "output_dir=b")
    train_here("sft", *rows, "train.max_steps=1", "dataset.eval_fraction=0", "output_dir=all")
    own = [{one["origin"] for one in answer("evaluate", f"run={run}", "max_new_tokens=1")["samples"]} for run in "ab"]
    for more in ([], [rows[1]]):
        found = answer("evaluate", "run=a", "against=b", "max_new_tokens=1", *more)
        assert {sample["origin"] for sample in found["samples"]} == own[0] & own[1] != set()

    assert "new to both with dataset.path=FILE" in refusal("evaluate", "run=a", "against=all")
    new = write_rows(Path("new.jsonl"), [row | {"prompt": f"new {row['prompt']}"} for row in EXAMPLES])
    assert answer("evaluate", "run=a", "against=all", f"dataset.path={new}", "generate=0")["rows"] == 16
    assert "against=./bb does not exist" in refusal("evaluate", "run=a", "against=./bb")


def test_a_chain_is_set_against_the_model_that_it_began_from(rows, tiny_model):
    first = train_here("sft", *rows, *LEARNS, "output_dir=first")
    second = train_here("sft", *rows, *LEARNS, "model.name=first")
    loss = answer("evaluate", f"run={second.folder}", f"against={tiny_model}", "generate=0")["metrics"]["loss"]
    assert loss["base"]["value"] == pytest.approx(first.summary["eval_before"]["loss"], abs=1e-4)

    tokenizer = make_model(Path("stranger")) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|other|>"))
    assert "another vocabulary" in refusal("evaluate", "run=first", "against=stranger")


def test_wrong_rows_come_first_with_their_lines_and_a_metric_of_ones_own_joins_the_others(tiny_model):
    lines = [f"{colour} {number},{colour}" for number in range(12) for colour in ("red", "blue")]
    Path("rows.csv").write_text("\n".join(["text,label", *lines]))
    by_heart = ["adapter=none", "train.learning_rate=5e-3", "train.max_steps=40", "output_dir=run"]
    train_here("sft", f"model.name={tiny_model}", "dataset.path=rows.csv", *by_heart)
    Path("rows.csv").write_text("\n".join(["text,label", *lines[:5], "blue 3,red"]))
    Path("mine.py").write_text(
        "def is_red(prompt, reply, reference):\n    return reply == 'red'\ndef fails(*_):\n    1 / 0"
    )

    asked = ["run=run", "dataset.path=rows.csv", "max_new_tokens=4", "metric=mine.py:fails,mine.py:is_red"]
    found = answer("evaluate", *asked, code=1)
    assert [found["metrics"][name]["tuned"]["value"] for name in ("accuracy", "is_red")] == [5 / 6, 3 / 6]
    assert found["labels"]["confusion"]["tuned"] == [[2, 0, 0], [1, 3, 0]]
    assert "rows.csv, line 2" in found["errors"][0]
    assert "Name one of is_red, fails" in refusal("evaluate", "run=run", "metric=mine.py")

    printed = command("evaluate", *asked[:3], "show=1")[0]
    assert "wrong: rows.csv, line 7" in printed
    assert "exact match" not in printed
    assert "Confusion matrix" in Path("run/report.html").read_text()


def test_calls_are_judged_by_their_tool_and_their_arguments(tiny_model):
    def chat(question, tool, **arguments):
        call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
        said = [("user", question), ("assistant", ""), ("tool", "ok"), ("assistant", "done")]
        messages = [{"role": role, "content": content} for role, content in said]
        messages[1]["tool_calls"] = [call]
        return {"messages": messages}

    rows = write_rows(Path("rows.jsonl"), [chat("red", "f", a=1, b=2), chat("cat", "g", a=3), chat("sun", "f", a=4)])
    by_heart = ["adapter=none", "train.learning_rate=5e-3", "train.max_steps=90", "dataset.eval_fraction=0"]
    run = train_here("sft", f"model.name={tiny_model}", f"dataset.path={rows}", *by_heart).folder
    write_rows(rows, [chat("red", "f", b=2, a=1), chat("cat", "g", a=0), chat("sun", "h", a=4)])
    metrics = answer("evaluate", f"run={run}", f"dataset.path={rows}")["metrics"]
    figures = [metrics[name] for name in ("tool_accuracy", "argument_accuracy")]
    assert [(one["rows"], one["base"]["value"], one["tuned"]["value"]) for one in figures] == [
        (3, 0, 2 / 3),
        (3, 0, 1 / 3),
    ]


@pytest.mark.slow
def test_the_harness_scores_both_models(rows):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    documents = [{"q": f"{n}", "choices": [words(n, 2), "zq xj"], "gold": 0} for n in range(8)]
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(write_rows(Path("task.jsonl"), documents).resolve())}}
    task |= {"doc_to_text": "q", "doc_to_choice": "choices", "doc_to_target": "gold"}
    Path("task.yaml").write_text(
        json.dumps(task | {"metric_list": [{"metric": "acc_norm"}, {"metric": "brier_score"}]})
    )
    train_here("sft", *rows, *LEARNS, "adapter=none", "output_dir=run")

    metrics = answer("evaluate", "run=run", "tasks=task.yaml", "generate=0")["metrics"]

    for side, folder in (("base", rows[0].partition("=")[2]), ("tuned", "run/model")):
        alone = simple_evaluate(
            HFLM(folder, device="cpu"), tasks=["task.yaml"], task_manager=TaskManager(include_defaults=False)
        )
        for name in ("acc_norm", "brier_score"):
            assert metrics[f"mine/{name}"][side]["value"] == pytest.approx(
                alone["results"]["mine"][f"{name},none"], abs=1e-4
            )
    assert metrics["mine/acc_norm"]["change"]["low"] is not None


def test_a_task_that_runs_generated_code_needs_consent(rows):
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "output_type": "generate_until"}
    task |= {"dataset_kwargs": {"data_files": str(write_rows(Path("task.jsonl"), [{"q": "red", "a": "b"}]).resolve())}}
    task |= {"doc_to_text": "q", "doc_to_target": "a", "generation_kwargs": {"max_gen_toks": 2}, "unsafe_code": True}
    Path("task.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "exact_match"}]}))
    train_here("sft", *rows, "train.max_steps=1", "output_dir=run")
    arguments = ["run=run", "tasks=task.yaml", "generate=0"]
    assert "add allow_code=true" in refusal("evaluate", *arguments)
    assert "mine/exact_match" in answer("evaluate", *arguments, "allow_code=true")["metrics"]
