"""`recipes.evaluate` is held to the figures of the trainer, which computes them in another way."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import answer, command, refusal
from tests.support.runs import PLAIN_SGD, copy_of, reference, train_here
from tests.support.tiny import EXAMPLES, PAIRS, make_model, words, write_rows

pytestmark = pytest.mark.quick


def assert_reproduces(result, *arguments):
    metrics = answer("evaluate", f"run={result.folder}", "generate=0", *arguments)["metrics"]
    for side, recorded in (("base", result.summary["eval_before"]), ("tuned", result.summary["eval_after"])):
        assert {name: metrics[name][side]["value"] for name in recorded} == pytest.approx(recorded, abs=1e-4)
    assert metrics["loss"]["change"]["value"] != pytest.approx(0, abs=1e-4)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("sft", []),
        ("dpo", []),
        ("sft", ["adapter=dora", "quantization=nf4"]),
        ("sft", ["adapter=none", "model.add_tokens=['<new>']", "dataset.system_prompt=<new>"]),
        ("sft", ["model.chat_template=llama3", "adapter.modules_to_save=[norm]"]),
        ("sft", ["adapter.init_lora_weights=pissa", "dataset.train_on=all"]),
        ("dpo", ["adapter=none", "train.loss_type=[ipo,hinge]", "train.loss_weights=[0.01,1]", "train.ld_alpha=0.5"]),
        ("dpo", ["train.loss_type=robust", "train.label_smoothing=0.1", "train.beta=0.5"]),
    ],
)
def test_it_reproduces_the_runs_own_scores(small_run, recipe, overrides):
    assert_reproduces(train_here(recipe, *small_run[recipe], *PLAIN_SGD, *overrides))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("first", ["adapter=lora", "adapter=none", "model.chat_template=llama3"])
def test_after_sft_the_base_is_the_sft_model_wherever_it_goes(small_run, first):
    train_here("sft", *small_run["sft"], *PLAIN_SGD, first, "output_dir=first")
    result = train_here("dpo", *small_run["dpo"], *PLAIN_SGD, "model.name=first")
    assert_reproduces(result)
    Path("first").rename("elsewhere")
    assert "add base=DIR" in refusal("evaluate", f"run={result.folder}")
    assert_reproduces(result, "base=elsewhere")


def test_it_needs_neither_the_data_nor_the_plugins(tiny_model):
    plugin = "from recipes import Plugin\nclass Loud(Plugin):\n    def transform_row(self, row):\n"
    Path("loud.py").write_text(plugin + "        return row | {'completion': row['completion'].upper()}\n")
    data = write_rows(Path("rows.jsonl"), EXAMPLES)
    result = train_here(
        "sft", f"model.name={tiny_model}", f"dataset.path={data}", *PLAIN_SGD, "+plugins.a._target_=loud.Loud"
    )
    data.unlink()
    Path("loud.py").write_text("raise SystemExit('imported')")
    assert_reproduces(result)


def test_a_run_without_its_held_out_rows_makes_them_again_unless_the_data_changed(tiny_model):
    data = write_rows(Path("rows.jsonl"), EXAMPLES)
    result = train_here("sft", f"model.name={tiny_model}", f"dataset.path={data}", *PLAIN_SGD)
    (result.folder / "held_out.parquet").unlink()
    assert_reproduces(result)
    write_rows(data, EXAMPLES[1:])
    assert "no longer gives the same rows" in refusal("evaluate", f"run={result.folder}")


SUMS = [{"question": f"{word}?", "answer": f"{word}\n#### {n},000"} for n, word in enumerate(["red", "cat", "sun"], 1)]


def test_replies_that_were_learnt_by_heart_match_and_end(tiny_model):
    data = f"dataset.path={write_rows(Path('sums.jsonl'), SUMS)}"
    by_heart = ["adapter=none", "train.learning_rate=1e-2", "train.max_steps=40", "dataset.eval_fraction=0"]
    run = f"run={train_here('sft', f'model.name={tiny_model}', data, *by_heart).folder}"
    assert "held no rows out" in refusal("evaluate", run)

    # One answer is worded otherwise, and one is another number.
    write_rows(Path("sums.jsonl"), [SUMS[0], SUMS[1] | {"answer": "#### 2000"}, SUMS[2] | {"answer": "sun\n#### 4"}])
    batched, alone = (answer("evaluate", run, data, f"batch_size={size}") for size in (16, 1))

    tuned = {name: metric["tuned"]["value"] for name, metric in batched["metrics"].items()}
    assert [tuned["exact_match"], tuned["final_number_match"], tuned["replies_ended"]] == [1 / 3, 2 / 3, 1]
    assert batched["metrics"]["final_number_match"]["base"]["value"] == 0
    assert batched["metrics"]["final_number_match"]["verdict"] == "within noise"
    assert [sample["tuned"] for sample in batched["samples"]] == [row["answer"] for row in SUMS]
    assert batched["samples"] == alone["samples"]
    assert "the run was trained on the prompts of 3 of these 3 rows, so the scores flatter it" in batched["notes"]


def test_a_runs_short_max_length_cuts_no_answer_off_other_rows(small_run):
    run = f"run={train_here('sft', *small_run['sft'], 'dataset.max_length=24').folder}"
    sums = write_rows(Path("sums.jsonl"), [SUMS[0], SUMS[1] | {"answer": "red " * 20 + "#### 2"}])
    whole, cut = (answer("evaluate", run, f"dataset.path={sums}", *more) for more in ([], ["dataset.max_length=32"]))
    assert [one["metrics"]["final_number_match"]["rows"] for one in (whole, cut)] == [2, 1]
    assert any("matches leave out" in note for note in cut["notes"])


def test_a_batch_that_does_not_fit_is_halved(small_run, monkeypatch):
    import torch

    from recipes.inference import generation

    def generate(model, tokenizer, prompts, *more, real=generation.generate):
        if len(prompts) > 2:
            raise torch.OutOfMemoryError
        return real(model, tokenizer, prompts, *more)

    run = [f"run={train_here('sft', *small_run['sft'], 'train.loss_type=dft').folder}", "max_new_tokens=4"]
    roomy = answer("evaluate", *run)
    monkeypatch.setattr(generation, "generate", generate)
    assert answer("evaluate", *run)["samples"] == roomy["samples"]
    assert any("the run's own loss was" in note for note in roomy["notes"])


def test_other_rows_may_be_shaped_as_the_runs_were_or_otherwise(tiny_model):
    odd = [{"q": row["prompt"], "a": row["chosen"], "b": row["rejected"]} for row in PAIRS]
    data = f"dataset.path={write_rows(Path('odd.jsonl'), odd)}"
    result = train_here("dpo", f"model.name={tiny_model}", data, "dataset.columns={prompt:q,chosen:a,rejected:b}")
    for rows, has_rewards in ((odd, True), (PAIRS, True), (EXAMPLES, False)):
        found = answer(
            "evaluate", f"run={result.folder}", f"dataset.path={write_rows(Path('a.jsonl'), rows)}", "generate=2"
        )
        assert (found["rows"], len(found["samples"])) == (16, 2)
        assert ("reward_accuracy" in found["metrics"]) == has_rewards


def test_rows_are_shown_as_text_and_the_result_joins_the_report(small_run):
    result = copy_of(reference("sft", *small_run["sft"]), "run")
    rows = write_rows(Path("a.jsonl"), [{"prompt": "[bold]a\x1b[2J", "completion": "<script>[/b]"}])
    printed, _ = command("evaluate", f"run={result.folder}", f"dataset.path={rows}", "max_new_tokens=3")
    assert "[bold]a\\x1b[2J" in printed
    assert "<script>[/b]" in printed
    assert "\x1b" not in printed
    (kept,) = (result.folder / "evaluations").iterdir()
    assert json.loads(kept.read_text())["metrics"]["loss"]["change"]["low"] is None
    assert "&lt;script&gt;[/b]" in (result.folder / "report.html").read_text()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("name", "more"), [("evaluate", []), ("chat", ["prompt=a"]), ("export", ["to=out"])])
def test_a_run_that_cannot_be_used_is_refused_with_the_fix(small_run, name, more):
    base = make_model(Path("base"))
    folder = train_here("sft", *small_run["sft"], "model.name=base", "train.max_steps=1", "output_dir=runs/a").folder

    def refused(*arguments):
        return refusal(name, *arguments, *more)

    assert "run=runs/sft-" in refused()
    assert "Did you mean runs/a?" in refused("run=runs/aa")
    assert "such as runs/a" in refused("run=runs")
    assert "is not a run's folder" in refused("run=base")
    assert "Did you mean allow_code=?" in refused("run=runs/a", "alow_code=true")

    shutil.move(base, "moved")
    assert "If it has moved, add base=DIR" in refused("run=runs/a")
    make_model(base, num_key_value_heads=4)
    assert "they have changed" in refused("run=runs/a")

    for file in ("adapter_model.safetensors", "adapter_config.json", "tokenizer.json", "generation_config.json"):
        whole = (folder / "model" / file).read_bytes()
        (folder / "model" / file).write_bytes(whole[:50])
        assert "is damaged" in refused("run=runs/a", "base=moved")
        (folder / "model" / file).write_bytes(whole)

    record = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(record.replace("trust_remote_code: false", "trust_remote_code: true"))
    assert "allow_code=true" in refused("run=runs/a")
    (folder / "config.yaml").write_text(record.replace("base_model", "other"))
    assert "config.yaml is damaged" in refused("run=runs/a")
    (folder / "config.yaml").write_text(record)
    (folder / "model").rename("model")
    assert "recipes.sft resume=runs/a" in refused("run=runs/a")
    assert not [path for path in Path().iterdir() if "out" in path.name or "export" in path.name]

    Path("model").rename(folder / "model")
    briefly = [] if name == "export" else ["max_new_tokens=2"]
    command(name, "run=runs/a/model", "base=moved", *more, *briefly)


@pytest.mark.slow
def test_a_long_row_is_scored_without_its_whole_logits(tmp_path):
    """Gemma 2 caps its logits after the head, and every piece of them must be capped."""
    import torch

    shape = {"vocab_size": 100_000, "head_dim": 16, "intermediate_size": 32, "num_key_value_heads": 2}
    model = make_model(tmp_path / "wide", "gemma2", final_logit_softcapping=2.0, **shape)
    long = write_rows(Path("long.jsonl"), [{"prompt": "red", "completion": words(1, 900)}, *EXAMPLES[2:5]])
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), EXAMPLES[:2])}", f"dataset.eval_path={long}"]
    result = train_here("sft", f"model.name={model}", *data, *PLAIN_SGD, "dataset.max_length=1024")
    sizes = []

    def note_size(module, inputs, output):
        if torch.is_tensor(output):
            sizes.append(output.numel())

    with torch.nn.modules.module.register_module_forward_hook(note_size):
        assert_reproduces(result)
    assert max(sizes) == 671 * 100_000  # of the row's 900 tokens


@pytest.mark.slow
@pytest.mark.processes
def test_two_replicas_give_the_replies_of_one_process(small_run):
    copy_of(reference("sft", *small_run["sft"], *PLAIN_SGD), "run")
    run = ["run=run", "max_new_tokens=4", "batch_size=2"]
    printed, said = command("evaluate", *run, "devices=2", "json=true")
    assert said.count("2 processes answer side by side") == 2  # for the base model and for the tuned one
    assert json.loads(printed) == answer("evaluate", *run)
