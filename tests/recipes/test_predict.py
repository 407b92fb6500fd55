"""`predict`, held to plain transformers and PEFT, one row at a time."""

import csv
import json
import multiprocessing
from pathlib import Path

import pandas
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from peft.tuners.lora import LoraLayer
from transformers import AutoTokenizer

from recipes.config.compose import compose
from recipes.inference import models
from recipes.inference.loading import load_models
from recipes.predict import inputs, journal
from recipes.predict.tables import write_table
from recipes.run_folder.opening import open_run
from tests.support.commands import answer, command, refusal
from tests.support.likelihood import log_probability
from tests.support.runs import PLAIN_SGD, reference, train_here
from tests.support.tiny import EXAMPLES, WORDS, make_model, words, write_rows

pytestmark = pytest.mark.quick
TICKETS = [{"id": n, "body": words(n, 1 + n % 7), "team": ("sun", "sun moon", "cat")[n % 3]} for n in range(24)]


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    common = [
        f"model.name={tiny_model}",
        f"model.public_name={tiny_model}",  # each test loads it from another folder
        "train.learning_rate=5e-3",
        "dataset.system_prompt=salt",
        "train.max_steps=12",
        "train.batch_size=16",
        "dataset.eval_fraction=0.05",
    ]
    labelled = f"dataset.path={write_rows(folder / 'tickets.jsonl', TICKETS)}", "dataset.prompt=Sort: {body}"
    return {
        "free": reference("sft", *common, f"dataset.path={write_rows(folder / 'rows.jsonl', EXAMPLES)}").folder,
        "labels": reference("sft", *common, *labelled, "dataset.completion={team}").folder,
    }


def plainly(run):
    model, tokenizer = (kind.from_pretrained(run / "model") for kind in (AutoPeftModelForCausalLM, AutoTokenizer))

    def prompt(text):
        chat = [{"role": "system", "content": "salt"}, {"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    return model, tokenizer, prompt


def predicted(run, rows, *overrides, to="out.jsonl"):
    write_rows(Path("in.jsonl"), rows)
    report = answer("predict", f"run={run}", "dataset.path=in.jsonl", f"to={to}", "max_new_tokens=12", *overrides)
    return report, [json.loads(line) for line in Path(to).read_text().splitlines()]


def test_every_row_gets_the_reply_that_it_gets_alone(runs):
    model, tokenizer, prompt = plainly(runs["free"])
    texts = [f"{n} {words(n, 1 + 5 * n % 13)}" for n in range(14)]
    rows = [{"n": n, "question": text} for n, text in enumerate(texts[:-3])]
    rows += [{"prompt": texts[-3], "completion": "cat"}, {"prompt": texts[-2], "chosen": "cat", "rejected": "dog"}]
    rows += [{"messages": [{"role": "user", "content": texts[-1]}, {"role": "assistant", "content": "cat"}]}]
    alone = []
    for text in texts:
        asked = prompt(text)
        ids = model.generate(**asked, max_new_tokens=12, do_sample=False)[0, asked["input_ids"].shape[1] :]
        text = tokenizer.decode(ids)
        alone.append({"prediction": text.removesuffix("<|im_end|>"), "cut": not text.endswith("<|im_end|>")})
    assert {answer["cut"] for answer in alone} == {True, False}, "some rows must end before others"
    assert predicted(runs["free"], rows)[1] == [row | answer for row, answer in zip(rows, alone, strict=True)]


def test_a_run_that_learnt_labels_answers_with_one_and_its_probability(runs):
    model, tokenizer, prompt = plainly(runs["labels"])
    report, rows = predicted(runs["labels"], [{"body": word} for word in WORDS] + TICKETS[:2])
    assert report["classes"] == ["cat", "sun", "sun moon"]
    tokens = [tokenizer.encode(f"{name}<|im_end|>") for name in report["classes"]]
    for row in rows:
        asked = prompt(f"Sort: {row['body']}")["input_ids"][0].tolist()
        shares = torch.tensor([log_probability(model, asked, said) for said in tokens]).softmax(0)
        assert row["prediction"] == report["classes"][shares.argmax()]
        assert row["probability"] == pytest.approx(float(shares.max()), abs=2e-4)


def test_a_bad_row_has_its_own_error_and_the_others_are_answered(runs):
    lines = [
        '{"prompt": "red", "error": 1}',
        '{"prompt": "red',
        json.dumps({"prompt": words(0, 400)}),
        '{"prompt": ""}',
    ]
    Path("in.jsonl").write_text("\n".join([*lines, '{"prompt": "blue"}']))
    report = answer("predict", f"run={runs['free']}", "dataset.path=in.jsonl", "to=out.csv", "max_new_tokens=4")
    assert (report["rows"], report["answered"], report["errors"]) == (5, 2, 3)
    table = pandas.read_csv("out.csv")
    assert list(table) == ["prompt", "error", "prediction", "cut", "error_2"]
    assert list(table["error_2"].notna()) == [False, True, True, True, False]
    assert "too long" in table["error_2"][2]


def test_after_a_kill_the_same_command_ends_with_the_same_file(runs, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW", 5)
    rows, add, added = [{"prompt": f"{n} {words(n, 1 + n % 5)}"} for n in range(13)], journal.Journal.add, []
    _, whole = predicted(runs["free"], rows, "batch_size=2", to="whole.jsonl")

    def dying(self, window, answers):
        added.append(len(answers))
        if len(added) == 5:
            self._write(b'{"window": 1, "answ')
            raise KeyboardInterrupt
        add(self, window, answers)

    monkeypatch.setattr(journal.Journal, "add", dying)
    arguments = f"run={runs['free']}", "dataset.path=in.jsonl", "to=out.jsonl", "max_new_tokens=12", "batch_size=2"
    command("predict", *arguments, code=130)
    assert not Path("out.jsonl").exists()
    assert f"going on after {sum(added[:4])} rows" in command("predict", *arguments)[1]
    assert sum(added) - added[4] == len(whole)
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert sorted(file.name for file in Path().iterdir()) == ["in.jsonl", "out.jsonl", "whole.jsonl"]


@pytest.mark.slow
@pytest.mark.processes
def test_two_replicas_write_the_file_that_one_process_does(runs, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW", 5)
    rows = [{"prompt": f"{n} {words(n, 400 if n == 6 else 1 + n % 5)}"} for n in range(13)]
    alone = predicted(runs["free"], rows, "batch_size=2", to="alone.jsonl")
    monkeypatch.setattr(models, "load_model", None)  # in this process, which must leave the answering to the replicas
    together = predicted(runs["free"], rows, "batch_size=2", "devices=2")
    assert together[1] == alone[1]
    assert (together[0]["answered"], together[0]["errors"]) == (12, 1)
    assert multiprocessing.active_children() == []


def loaded(run, *overrides, with_base=False):
    """The names of the layers that have an adapter, and the logits of a few tokens."""
    opened = open_run({"run": str(run), "checkpoint": "", "base": "", "allow_code": "false"})
    with load_models(opened, compose("sft", overrides), with_base=with_base)[0].using("tuned") as model:
        adapted = [name for name, layer in model.named_modules() if isinstance(layer, LoraLayer)]
        return adapted, model(input_ids=torch.arange(20)[None]).logits


@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_the_adapter_is_merged_unless_the_base_is_needed(adapter, small_run):
    run = reference("sft", *small_run["sft"], *PLAIN_SGD, f"adapter={adapter}").folder
    (adapted, logits), (adapted_apart, logits_apart) = loaded(run), loaded(run, with_base=True)
    assert (len(adapted), len(adapted_apart)) == (0, 14)
    torch.testing.assert_close(logits, logits_apart, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("setting", "precision", "layers_apart"),
    [
        ("train.learning_rate=1e-7", "bf16", 14),
        ("train.learning_rate=2e-2", "bf16", 0),
        ("quantization=nf4", "fp32", 14),
    ],
)
def test_an_update_that_rounding_would_lose_stays_apart(setting, precision, layers_apart, small_run, tmp_path, capsys):
    model = make_model(tmp_path / "stored", dtype="bfloat16")
    run = train_here("sft", *small_run["sft"], f"model.name={model}", setting).folder
    adapted, logits = loaded(run, f"precision={precision}")
    assert len(adapted) == layers_apart
    assert ("14 of 14 layers keep their adapter apart" in capsys.readouterr().err) == setting.endswith("1e-7")
    if layers_apart:
        assert torch.equal(logits, loaded(run, f"precision={precision}", with_base=True)[1])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["dataset.path=in.csv", "to=in.csv"], "never overwritten"),
        (["dataset.path=in.csv", "to=out.pdf"], ".jsonl, .csv"),
        (["dataset.path=in.csv", "to=out.csv"], "body is not among its columns: note"),
        (["to=out.csv"], "dataset.path=FILE"),
        (["dataset.path=in.csv", "to=out.csv", "batch_size=many"], "expected auto or a whole number"),
        (["dataset.path=in.csv", "to=out.csv", "batch_size=0"], "expected auto or a whole number from 1 up"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(runs, arguments, expected):
    Path("in.csv").write_text("note\nred\n")
    assert expected in refusal("predict", f"run={runs['labels']}", *arguments)
    assert [file.name for file in Path().iterdir()] == ["in.csv"]


def test_text_stays_text_in_every_kind_of_file():
    import openpyxl

    rows = [{"n": "-1.5", "odd": 1, "prediction": "=1+1"}, {"n": "007", "odd": [1], "prediction": "é\x1b_x0041_"}]
    for suffix in ("csv", "xlsx", "parquet"):
        write_table(Path(f"out.{suffix}"), list(rows[0]), lambda: [rows[:1], rows[1:]])
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [["-1.5", "1", "'=1+1"], ["007", "[1]", "é\x1b_x0041_"]]
    assert openpyxl.load_workbook("out.xlsx").active["C2"].data_type == "s"
    expected = [row["prediction"] for row in rows]
    assert list(pandas.read_excel("out.xlsx", engine="calamine")["prediction"]) == expected
    assert list(pandas.read_parquet("out.parquet")["prediction"]) == expected


def test_spreading_the_layers_is_refused_without_several_gpus(runs):
    write_rows(Path("in.jsonl"), [{"prompt": "red"}])
    said = refusal("predict", f"run={runs['free']}", "dataset.path=in.jsonl", "to=out.jsonl", "parallel=split")
    assert "parallel=split needs several GPUs" in said


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("rows.csv", "prompt\n" + '""\n' * 600 + "red\n", [""] * 600 + ["red"]),
        ("rows.csv", "prompt\n\nred\n\nprompt\n\nblue\n", ["", "red", "", "prompt", "", "blue"]),
        ("rows.csv", "id,prompt\n1,red\n,\n3,cat,dog\n4\n\n", ["red", "", "cat", ""]),
        ("rows.txt", "red\n\nblue\n", ["red", "", "blue"]),
    ],
    ids=["empty at first", "one column", "ragged", "text"],
)
def test_every_row_of_the_input_is_one_row_of_the_output(runs, name, content, prompts):
    Path(name).write_text(content)
    facts = answer("predict", f"run={runs['free']}", f"dataset.path={name}", "to=out.csv", "max_new_tokens=2")
    rows = pandas.read_csv("out.csv", keep_default_na=False, dtype=str)
    assert (facts["rows"], list(rows["text" if name == "rows.txt" else "prompt"])) == (len(prompts), prompts)
    if "id" in rows:
        assert (list(rows["id"]), list(rows["column 3"])) == (["1", "", "3", "4"], ["", "", "dog", ""])
        assert [bool(error) for error in rows["error"]] == [False, True, True, True]


def test_a_sheets_empty_and_hidden_rows_keep_their_places(runs):
    import openpyxl

    book = openpyxl.Workbook()
    sheet = book.active
    sheet["A1"], sheet["A2"], sheet["A4"] = "prompt", "red", "blue"
    sheet.row_dimensions[2].hidden = True
    book.save("rows.xlsx")
    command("predict", f"run={runs['free']}", "dataset.path=rows.xlsx", "to=out.jsonl", "max_new_tokens=2")
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(row["prompt"], "error" in row) for row in rows] == [("red", False), ("", True), ("blue", False)]


def test_a_thousand_labels_are_classes_and_get_an_accuracy(tiny_model):
    rows = [{"text": f"{words(n, 2)} {n}", "label": f"team_{n}"} for n in range(1000)]
    settings = [f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "train.max_steps=1", "dataset.eval_rows=4"]
    train_here("sft", f"model.name={tiny_model}", *settings, "output_dir=run")
    report = answer("evaluate", "run=run")
    assert "accuracy" in report["metrics"]
    assert "final_number_match" not in report["metrics"]
    assert len(report["labels"]["each"]) == 1000
    assert {sample["tuned"] for sample in report["samples"]} <= {row["label"] for row in rows}
