"""`schema=` in chat, predict and evaluate, and the shape that a run learns."""

import functools
import itertools
import json
import os
import pickle
import tempfile
from pathlib import Path

import jsonschema
import pytest
import trl
import yaml

from recipes.data.examples import Chat
from recipes.data.rules_of_run import classes_of, schema_of
from recipes.inference.responder import Responder
from recipes.inference.schema_option import read_schema
from recipes.inference.schemas import json_rule
from recipes.run_folder.opening import open_run
from tests.support.apple import stop_one_pass_late
from tests.support.commands import answer, command, refusal
from tests.support.grammars import record
from tests.support.runs import copy_of, reference, train_here
from tests.support.tiny import EXAMPLES, WORDS, make_model, write_rows

pytestmark = pytest.mark.quick
ROWS = [
    {"prompt": f"{first} {second}", "completion": json.dumps({"zwölf": first, "a": len(second)})}
    for first, second in itertools.product(WORDS[:6], repeat=2)
]
SHAPE = record(zwölf={"type": "string"}, a={"type": "number"})
OTHER = record(größe={"enum": ["groß", "小"]}, inner=record(ok={"type": "boolean"}))


@functools.cache
def _json_run(tiny_model):
    file = write_rows(Path(tempfile.mkdtemp(dir=os.environ["HF_DATASETS_CACHE"]), "rows.jsonl"), ROWS)
    steps = ["adapter=none", "train.learning_rate=5e-3", "train.max_steps=60", "dataset.eval_rows=4", "curve_points=0"]
    return reference("sft", f"model.name={tiny_model}", f"dataset.path={file}", *steps, "train.batch_size=16")


@pytest.fixture
def run(tiny_model):
    Path("other.json").write_text(json.dumps(OTHER))
    return f"run={copy_of(_json_run(tiny_model), 'learnt').folder}"


def opened(run):
    return open_run({"run": run.removeprefix("run="), "checkpoint": "", "base": "", "allow_code": "false"})


def predictions(run, *more):
    Path("out.jsonl").unlink(missing_ok=True)
    answer("predict", run, f"dataset.path={write_rows(Path('in.jsonl'), ROWS[::6])}", "to=out.jsonl", *more)
    return [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]


def barely_trained(tiny_model, rows, *more):
    data = f"dataset.path={write_rows(Path('rows.jsonl'), rows)}"
    train_here("sft", f"model.name={tiny_model}", data, "train.max_steps=1", "output_dir=run", *more)
    return opened("run=run")


def test_the_shape_is_the_default_and_changes_no_reply_that_has_it(run):
    assert json.dumps(schema_of(opened(run))) == json.dumps(SHAPE)
    held = predictions(run)
    assert held == predictions(run, "schema=false")
    assert all(reply.startswith('{"zw\\u00f6lf": "') for reply in held)
    assert "schema=false frees it" in command("chat", run, "prompt=red")[1]
    assert "schema=false" not in command("chat", run, "prompt=red", "schema=false")[1]


def test_a_pass_that_generate_undoes_on_apples_gpu_does_not_advance_a_constraint(run, monkeypatch):
    asked = ["schema=other.json", "max_new_tokens=200"]
    expected = predictions(run, *asked)
    assert len(set(map(len, expected))) > 1  # so that rows leave the batch
    stop_one_pass_late(monkeypatch)
    assert predictions(run, *asked) == expected


def test_the_shape_is_no_default_under_the_llguidance_that_forbids_escapes(run, monkeypatch):
    monkeypatch.setattr("recipes.inference.schema_option.allows_unicode_escapes", lambda: False)
    assert "replies are not held to the JSON shape" in command("chat", run, "prompt=red")[1]


@pytest.mark.parametrize("temperature", ["1e-45", "1e-4", "1e300"])
def test_chat_takes_any_temperature_with_and_without_a_schema(run, temperature):
    asked = ["prompt=red green", f"temperature={temperature}", "max_new_tokens=9"]
    assert answer("chat", run, *asked)["reply"].lstrip().startswith("{")
    is_greedy = answer("chat", run, *asked, "schema=false")["reply"].startswith('{"zw')
    assert is_greedy == (float(temperature) < 1)


def test_preview_says_that_replies_will_be_held_or_names_the_first_row_that_keeps_them_from_it(tiny_model):
    def said_of(rows):
        data = f"dataset.path={write_rows(Path('rows.jsonl'), rows)}"
        return " ".join("".join(command("preview", f"model.name={tiny_model}", data)).replace("│", "").split())

    assert "answers will be held to their shape" in said_of(ROWS)
    fenced = ROWS[4] | {"completion": f"```json\n{ROWS[4]['completion']}\n```"}
    assert "1 of 36 rows are not plain ones, first at rows.jsonl, line 5" in said_of([*ROWS[:4], fenced, *ROWS[5:]])
    assert "JSON" not in said_of([*ROWS[:16], *EXAMPLES])


def test_evaluate_says_when_the_references_cannot_fit_a_given_schema(run):
    notes = answer("evaluate", run, "schema=other.json", "max_new_tokens=4")["notes"]
    assert any("references do not fit the schema" in note for note in notes)


def test_a_file_holds_chat_and_predict_to_a_schema_that_the_model_never_saw(run):
    asked = ["schema=other.json", "max_new_tokens=200"]
    replies = predictions(run, *asked)
    replies += [answer("chat", run, "prompt=red", *asked, f"temperature={heat}")["reply"] for heat in (0, 1, 1e-60)]
    for reply in replies:
        jsonschema.validate(json.loads(reply), OTHER)
    assert replies[-1] == replies[-3]


def test_evaluate_holds_both_models_and_does_not_show_validity_as_learnt(run):
    held, free, other = (answer("evaluate", run, f"schema={value}") for value in ("auto", "false", "other.json"))
    assert (held["schema"], free["schema"], other["schema"]) == (SHAPE, None, OTHER)
    assert all(sample["base"].lstrip().startswith("{") for sample in held["samples"])
    assert "json_valid" in held["not_shown"]
    assert "json_valid" not in free["not_shown"]
    assert free["metrics"]["json_valid"]["base"]["value"] == 0
    assert held["general_samples"] == free["general_samples"]
    assert len(list((opened(run).folder / "evaluations").glob("*.json"))) == 3


@pytest.mark.parametrize("rows", [EXAMPLES, [row | {"completion": '{"b": 1}'} for row in EXAMPLES]])
def test_rows_of_another_task_are_not_held_to_the_runs_shape(run, rows):
    found = answer("evaluate", run, f"dataset.path={write_rows(Path('new.jsonl'), rows)}", "max_new_tokens=2")
    assert found["schema"] is None
    assert any("not held to the shape" in note for note in found["notes"])


def test_one_held_out_reply_in_prose_leaves_a_run_without_a_shape(tiny_model):
    held_out = write_rows(Path("held.jsonl"), EXAMPLES[:1])
    assert schema_of(barely_trained(tiny_model, ROWS, f"dataset.eval_path={held_out}")) is None


def test_a_few_repeated_objects_are_a_shape_and_no_classes(tiny_model):
    rows = [row | {"completion": json.dumps({"${ok}": n % 2 == 0})} for n, row in enumerate(ROWS)]
    trained = barely_trained(tiny_model, rows)
    assert (classes_of(trained), schema_of(trained)) == ([], record(**{"${ok}": {"type": "boolean"}}))


def test_a_file_takes_the_place_of_classes_which_are_otherwise_sampled(run, tiny_model):
    barely_trained(tiny_model, [row | {"completion": WORDS[n % 3]} for n, row in enumerate(ROWS)])
    assert answer("chat", "run=run", "prompt=red", "temperature=2")["reply"] in WORDS[:3]
    for reply in predictions("run=run", "schema=other.json"):
        jsonschema.validate(json.loads(reply), OTHER)


def test_an_older_run_and_a_stage_of_dpo_have_no_shape(run):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS]
    data = f"dataset.path={write_rows(Path('pairs.jsonl'), pairs)}"
    train_here("dpo", f"model.name={opened(run).folder}", data, "train.max_steps=1", "output_dir=dpo")
    assert schema_of(opened("run=dpo")) is None

    file = opened(run).folder / "config.yaml"
    stored = yaml.safe_load(file.read_text())
    del stored["run"]["reply_schema"]
    file.write_text(yaml.safe_dump(stored))
    assert schema_of(opened(run)) is None


def test_a_responder_is_pickled_after_use_and_allows_no_thought_that_was_not_learnt(run):
    finished = opened(run)
    tokenizer = finished.tokens().tokenizer
    responder = Responder(finished, tokenizer, schema=SHAPE)
    responder.constraint(json_rule(SHAPE), [4])
    responder = pickle.loads(pickle.dumps(responder))
    thinking = tokenizer.encode("<think>so</think>" + ROWS[0]["completion"])
    assert responder.fits(SHAPE, [4], tokenizer.encode(ROWS[0]["completion"]))
    assert not responder.fits(SHAPE, [4], thinking)


def test_a_run_that_learnt_to_think_has_the_shape_of_its_answers_and_may_think(tiny_model):
    rows = [row | {"completion": f"<think>so</think>{row['completion']}"} for row in ROWS]
    trained = barely_trained(tiny_model, rows)
    found = answer("evaluate", "run=run", "max_new_tokens=2")
    assert found["samples"][0]["reference"].startswith("<think>")
    assert schema_of(trained) == found["schema"] == SHAPE


def test_a_model_with_a_switch_may_think_only_when_the_prompt_has_it_on(tmp_path):
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    trained = barely_trained(make_model(tmp_path / "qwen3", template=template), ROWS)
    responder = Responder(trained, trained.tokens().tokenizer)
    thinking = responder.prompter.tokenizer.encode(f"<think>\nso\n</think>\n\n{ROWS[0]['completion']}")
    for options, may_think in (({}, False), ({"enable_thinking": True}, True)):
        prompt = responder.prompter.ids(Chat([{"role": "user", "content": "red"}], options=options))
        assert responder.fits(SHAPE, prompt, thinking) == may_think


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_read_bare_or_wrapped(encoding):
    named = {"name": "order", "strict": True, "schema": OTHER}
    response_format = {"type": "json_schema", "json_schema": named}
    for content in (
        OTHER,
        named,
        response_format,
        {"response_format": response_format},
        {"type": "json_schema", **named},
    ):
        Path("s.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
        assert read_schema("s.json") == OTHER


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "does not exist"),
        ("", "is not JSON"),
        ('{"name": "Ada"}', "has no JSON Schema"),
        ('{"type": "a"}', "type: a"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_loads(run, content, said):
    (opened(run).folder / "model" / "model.safetensors").write_text("")
    if content is not None:
        Path("s.json").write_text(content)
    rows = f"dataset.path={write_rows(Path('in.jsonl'), ROWS)}"
    for name, *more in (["chat", "prompt=a"], ["predict", rows, "to=out.jsonl"], ["evaluate"]):
        assert said in refusal(name, run, "schema=s.json", *more)
