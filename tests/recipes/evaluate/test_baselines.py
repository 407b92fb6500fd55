"""The baselines are held to plain scikit-learn and plain transformers, and the sentence to runs of known worth."""

import json
import random
import shlex
from pathlib import Path

import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.answers.words import change_between
from recipes.config.compose import compose
from recipes.config.recipes import find_recipe
from recipes.evaluate.baselines import advice, measuring
from recipes.evaluate.baselines.examples import Example, Frame
from recipes.evaluate.baselines.simple import NoBaseline, commonest_answer, tfidf_answers
from recipes.evaluate.baselines.worth import judge_worth
from recipes.evaluate.intervals import Sample
from recipes.evaluate.measures import FROM_CHANCE
from recipes.models import caches
from recipes.planning.hardware import described_machine
from recipes.run_folder.opening import open_run
from recipes.tune.request import read_request
from tests.support.commands import answer, command
from tests.support.runs import PLAIN_SGD, compose_run, copy_of, reference, train_here
from tests.support.tiny import EXAMPLES, WORDS, make_model, make_tokenizer, write_rows

pytestmark = pytest.mark.quick

TOPICS = {"colour": ["red", "green", "blue"], "animal": ["cat", "dog", "bird"], "sky": ["sun", "moon", "star"]}
FILLERS = ["one", "two", "three", "salt"]
LEARNS = ("adapter=none", "train.learning_rate=3e-3", "train.max_steps=120", "train.batch_size=16", "curve_points=0")
LEARNS_NOTHING = ("train.learning_rate=1e-9", "train.max_steps=1")


def rows_by_topic(count, seed, wrong_share=0.0):
    """One word tells the label, which TF-IDF finds."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        label = draw.choices(list(TOPICS), [3, 2, 1])[0]
        text = [*draw.choices(FILLERS, k=5), draw.choice(TOPICS[label])]
        if draw.random() < wrong_share:
            label = draw.choice(list(TOPICS))
        rows.append({"text": " ".join(text), "label": label})
    return rows


def rows_by_order(count, seed):
    """Each text has the same two words, and the label is the later one. No count of words or pairs tells that."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        first, second = draw.sample(["red", "cat"], 2)
        text = [*draw.choices(FILLERS, k=2), first, *draw.choices(FILLERS, k=3), second, draw.choice(FILLERS)]
        rows.append({"text": " ".join(text), "label": second})
    return rows


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    rows = {
        "topics": rows_by_topic(200, 0, wrong_share=0.3),
        "new_topics": rows_by_topic(120, 1, wrong_share=0.3),
        "clean_topics": rows_by_topic(200, 2),
        "order": rows_by_order(400, 0),
        "new_order": rows_by_order(80, 1),
    }
    return {name: write_rows(folder / f"{name}.jsonl", of_file) for name, of_file in rows.items()}


@pytest.fixture(scope="module")
def untrained(files, tmp_path_factory):
    with_room_for_examples = make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    return reference("sft", f"model.name={with_room_for_examples}", f"dataset.path={files['topics']}", *LEARNS_NOTHING)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_simple_baselines_equal_a_plain_script(tiny_model, files):
    settings = ["dataset.eval_fraction=0", "dataset.prompt='Sort this red cat: {text}'", "dataset.completion='{label}'"]
    run = train_here("sft", f"model.name={tiny_model}", f"dataset.path={files['topics']}", *LEARNS_NOTHING, *settings)
    evaluation = answer("evaluate", f"run={run.folder}", f"dataset.path={files['new_topics']}")

    known = read_rows(files["topics"])
    asked = [read_rows(files["new_topics"])[int(one["origin"].split()[-1]) - 1] for one in evaluation["samples"]]
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    plain = make_pipeline(make_union(words, characters), LinearSVC())
    plain.fit([row["text"] for row in known], [row["label"] for row in known])
    labels = [row["label"] for row in asked]

    baselines = evaluation["baselines"]
    assert list(baselines) == ["commonest", "tfidf", "few_shot"]
    assert len(asked) > 100
    assert baselines["commonest"]["base"]["value"] == pytest.approx(labels.count("colour") / len(labels))
    assert 0.6 < baselines["tfidf"]["base"]["value"] < 0.9
    assert baselines["tfidf"]["base"]["value"] == pytest.approx(plain.score([row["text"] for row in asked], labels))
    assert {one["tuned"]["value"] for one in baselines.values()} == {
        evaluation["metrics"]["accuracy"]["tuned"]["value"]
    }


def test_a_model_that_reads_word_order_beats_tfidf(tiny_model, files):
    run = train_here("sft", f"model.name={tiny_model}", f"dataset.path={files['order']}", *LEARNS)
    evaluation = answer("evaluate", f"run={run.folder}", f"dataset.path={files['new_order']}")

    assert evaluation["metrics"]["accuracy"]["tuned"]["value"] > 0.95
    assert (evaluation["worth"]["verdict"], evaluation["worth"]["advice"]) == ("better", [])
    assert evaluation["worth"]["text"].startswith("Tuning beat the best baseline")
    assert all(0.5 <= sample["probability"] <= 1 for sample in evaluation["samples"])


def test_a_model_that_learnt_nothing_loses_and_each_advice_can_be_followed(untrained, files, monkeypatch):
    roomy = described_machine(compose("sft", ["hardware=h100"]))
    larger_preset = advice.larger_preset
    monkeypatch.setattr(
        advice, "larger_preset", lambda run, recipe, _, **more: larger_preset(run, recipe, roomy, **more)
    )
    copy_of(untrained, "run")
    printed, _ = command("evaluate", "run=run", f"dataset.path={files['clean_topics']}")
    (saved,) = Path("run/evaluations").iterdir()
    worth = json.loads(saved.read_text())["worth"]

    assert (worth["verdict"], worth["best"]) == ("worse", "tfidf")
    assert "Tuning lost to TF-IDF with a linear model: accuracy" in " ".join(printed.split())
    assert "Tuning lost to TF-IDF with a linear model:" in Path("run/report.html").read_text()
    longer, *commands = [shlex.split(one["command"])[2:] for one in worth["advice"]]
    assert longer == ["recipes.sft", "run/config.yaml", "train.max_steps=3"]
    assert compose_run(find_recipe("sft"), longer[1:]).train.max_steps == 3
    assert commands[0][0] == "recipes.suspects"
    assert answer("suspects", *commands[0][1:])["suspects"] > 0
    assert commands[1] == ["recipes.tune", "recipe=sft", "run/config.yaml"]
    assert read_request(find_recipe("sft"), commands[1][2:]).config.learning_rate == 1e-9
    assert ["recipes.sft", "run/config.yaml", "model=qwen3_0_6b"] in commands
    assert compose_run(find_recipe("sft"), ["run/config.yaml", "model=qwen3_0_6b"]).model.name == "Qwen/Qwen3-0.6B"


def test_no_preset_is_named_that_does_not_fit(untrained):
    run = open_run({"run": str(untrained.folder), "base": "", "allow_code": "false"})
    machine = described_machine(compose("sft", ["hardware=t4"]))
    assert advice.larger_preset(run, run.trained_by(), machine, longest_row=64) == "qwen3_0_6b"
    assert advice.larger_preset(run, run.trained_by(), machine, longest_row=2_000_000) is None


def test_a_run_ends_on_its_accuracy_beside_the_baselines_that_evaluate_finds(untrained):
    summary = untrained.summary
    evaluation = answer("evaluate", f"run={copy_of(untrained, 'run').folder}")
    printed, _ = command("sft", "resume=run")

    assert summary["accuracy"] == {"before": 0, "after": 0, "rows": evaluation["rows"]}
    for name in ("commonest", "tfidf"):
        assert summary["baselines"][name]["base"]["value"] == pytest.approx(
            evaluation["baselines"][name]["base"]["value"]
        )
    assert summary["worth"]["text"].startswith("Tuning lost to")
    assert printed.index("Held-out accuracy: 0% before, 0% after") < printed.index("Held-out loss")
    assert "Tuning lost to" in printed
    assert "a reply that is no label counts as wrong here" in " ".join(printed.split())


def hits(right, rows, first=0):
    return [first <= row < first + right for row in range(rows)]


@pytest.mark.parametrize(
    ("rows", "tuned", "tfidf", "opening", "lacks_rows"),
    [
        (400, 380, 350, "Tuning beat the best baseline, TF-IDF", False),
        (400, 350, 380, "Tuning lost to TF-IDF", False),
        (400, 360, 358, "Too close to call between tuning and TF-IDF", False),
        (30, 28, 26, "Too close to call between tuning and TF-IDF", True),
    ],
)
def test_the_sentence_goes_by_the_strongest_baseline(rows, tuned, tfidf, opening, lacks_rows):
    def beside(right):
        return Sample(range(rows)).compare_hits("accuracy", hits(right, rows), hits(tuned, rows))

    worth = judge_worth("accuracy", {"base": beside(0), "tfidf": beside(tfidf), "few_shot": beside(rows // 2)})
    assert worth.text.startswith(opening)
    assert f"accuracy {tuned / rows:.1%} against {tfidf / rows:.1%} on {rows} rows" in worth.text
    assert worth.lacks_rows is worth.text.endswith("too few to tell.") is lacks_rows


def test_a_clear_loss_is_clear_from_the_sums_of_groups_too():
    tuned, tfidf = [10, 11] * 6, [13, 14, 14, 13] * 3
    by_group = Sample(range(12), [15] * 12, are_groups=True).compare_hits("accuracy", tfidf, tuned)
    by_row = Sample(range(180)).compare_hits("accuracy", hits(162, 180), hits(126, 180))
    assert (by_group.verdict, by_group.tuned) == ("worse", by_row.tuned)
    assert by_group.change.value == pytest.approx(by_row.change.value)


def test_a_base_model_that_ties_on_every_pair_is_said_to_have_half():
    tied = Sample(range(100)).compare_hits(FROM_CHANCE, hits(0, 100), hits(30, 100), chance=0.5)
    text = judge_worth("reward_accuracy", {"base": tied}).text
    assert text.startswith("Tuning lost to the base model: reward accuracy 30.0% against 50.0% on 100 rows (-20.0")


def test_longer_chats_are_shown_by_their_first_turn_and_get_no_baseline_at_the_end_of_a_run(tiny_model, monkeypatch):
    def turn(row):
        return [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": row["label"]}]

    pairs = zip(rows_by_topic(60, 0), rows_by_topic(60, 1), strict=True)
    data = write_rows(Path("chats.jsonl"), [{"messages": turn(first) + turn(second)} for first, second in pairs])
    model = make_model(Path("model"), max_position_embeddings=1024)
    run = train_here("sft", f"model.name={model}", f"dataset.path={data}", *LEARNS_NOTHING)
    given = spy_on_the_prompted_model(monkeypatch)
    answer("evaluate", f"run={run.folder}", "generate=1")

    prompt = AutoTokenizer.from_pretrained(tiny_model).decode(list(given[0][1].questions[0].prompt))
    assert prompt.count("assistant") == prompt.count("<|im_start|>assistant") > 2
    assert run.summary["worth"] is None


def test_the_best_baseline_by_loss_is_the_lowest():
    noise = [0.01 * (row % 5) for row in range(50)]

    def beside(loss):
        return Sample(range(50)).compare_means("loss", [loss + one for one in noise], [1.0] * 50, better=-1)

    assert judge_worth("loss", {"base": beside(3), "few_shot": beside(2)}, better=-1).best == "few_shot"


def spy_on_the_prompted_model(monkeypatch):
    given = []

    def run_model(models, side, name, inputs, real=measuring.run_model):
        given.append((side, inputs))
        return real(models, side, name, inputs)

    monkeypatch.setattr(measuring, "run_model", run_model)
    return given


def test_the_prompted_base_is_told_the_labels_and_shown_a_training_row_of_each(untrained, tiny_model, monkeypatch):
    given = spy_on_the_prompted_model(monkeypatch)
    evaluation = answer("evaluate", f"run={copy_of(untrained, 'run').folder}", "generate=5")
    ((side, inputs),) = given

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    assert side == "base"
    for question, sample in zip(inputs.questions, evaluation["samples"], strict=True):
        prompt = tokenizer.decode(list(question.prompt))
        examples = prompt.removesuffix(sample["prompt"])
        assert examples != prompt
        assert examples.startswith("<|im_start|>user\nAnswer each message with one of these labels")
        assert "animal, colour, sky" in examples
        assert [examples.count(f"assistant\n{label}<|im_end|>\n") for label in TOPICS] == [1, 1, 1]
        assert sample["prompt"] not in examples


def test_the_examples_are_read_once_for_a_whole_batch_of_prompts(untrained, monkeypatch):
    rows_after_one_reading = []

    def copy_row_after_padding(cache, paddings, real=caches.copy_row_after_padding):
        rows_after_one_reading.append(len(paddings))
        real(cache, paddings)

    monkeypatch.setattr(caches, "copy_row_after_padding", copy_row_after_padding)
    answer("evaluate", f"run={copy_of(untrained, 'run').folder}", "generate=16")
    assert rows_after_one_reading == [16]


def test_free_replies_are_set_beside_the_prompted_bases_loss(small_run, tiny_model, monkeypatch):
    given = spy_on_the_prompted_model(monkeypatch)
    long_rows = [row | {"completion": " ".join(WORDS[n % 5 :])} for n, row in enumerate(EXAMPLES)]
    data = f"dataset.path={write_rows(Path('long.jsonl'), long_rows)}"
    run = train_here("sft", f"model.name={tiny_model}", data, "dataset.eval_rows=5", *PLAIN_SGD)
    evaluation = answer("evaluate", f"run={run.folder}", "max_new_tokens=8")
    ((_, inputs),) = given

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    total = tokens = 0
    for sequence in inputs.sequences:
        count = sum(label != -100 for label in sequence["labels"])
        ids, labels = torch.tensor([sequence["input_ids"]]), torch.tensor([sequence["labels"]])
        total += count * model(ids, labels=labels).loss.item()
        tokens += count

    (baseline,) = evaluation["baselines"].values()
    assert (list(evaluation["baselines"]), evaluation["worth"]["figure"]) == (["few_shot"], "loss")
    assert baseline["base"]["value"] == pytest.approx(total / tokens, abs=1e-4)
    assert baseline["base"]["value"] != pytest.approx(evaluation["metrics"]["loss"]["base"]["value"], abs=1e-3)
    assert baseline["tuned"] == evaluation["metrics"]["loss"]["tuned"]
    assert "exact_match" not in evaluation["not_shown"]


def test_preferences_that_changed_no_reply_say_so(small_run):
    run = train_here("dpo", *small_run["dpo"], "train.learning_rate=1e-7")
    evaluation = answer("evaluate", f"run={run.folder}", "max_new_tokens=8")
    assert (evaluation["worth"]["figure"], list(evaluation["baselines"])) == ("reward_accuracy", ["few_shot"])
    assert (evaluation["changes"]["changed"], evaluation["changes"]["replies"]) == (0, 5)
    assert evaluation["worth"]["text"].endswith("5 of 5 replies are the same as before tuning.")


def test_the_replies_that_changed_most_are_shown(small_run):
    run = train_here("dpo", *small_run["dpo"], "train.learning_rate=2e-3", "final_weights=last")
    printed, _ = command("evaluate", f"run={run.folder}", "max_new_tokens=8", "show=1")
    (saved,) = (run.folder / "evaluations").iterdir()
    evaluation = json.loads(saved.read_text())

    changed = [sample for sample in evaluation["samples"] if sample["base"] != sample["tuned"]]
    most = max(evaluation["samples"], key=lambda sample: sample["change"])
    assert evaluation["changes"]["changed"] == len(changed) > 0
    assert f"{most['change']:.0%} of the words changed" in printed
    assert f"Replies that changed: {len(changed)} of 5" in printed
    assert f"<b>{len(changed)} of 5 replies changed.</b>" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("a b c d", "a b c d", 0),
        ("a b c d", "a b c e", 0.25),
        ("a b", "c d", 1),
        ("", "", 0),
        ("небо сегодня очень синее", "небо сегодня очень ясное", 0.25),
        ("天是蓝的", "天是红的", 0.25),
    ],
)
def test_a_change_is_the_share_of_words_that_differ(before, after, change):
    assert change_between(before, after) == change


def test_without_its_data_a_run_is_still_evaluated_and_a_note_says_why_there_is_no_baseline(tiny_model):
    data = write_rows(Path("rows.jsonl"), rows_by_topic(60, 0))
    run = f"run={train_here('sft', f'model.name={tiny_model}', f'dataset.path={data}', *LEARNS_NOTHING).folder}"
    assert answer("evaluate", run, "baselines=false")["worth"] is None
    data.unlink()
    evaluation = answer("evaluate", run)
    assert (evaluation["baselines"], evaluation["worth"]["best"]) == ({}, "base")
    assert "the baselines are left out, since the training rows cannot be read" in evaluation["worth"]["notes"][0]


def test_rows_that_chose_the_weights_are_said_to_flatter_them(noise):
    run = train_here("sft", *noise, "train.learning_rate=1e-2", "train.max_steps=40", "curve_points=9")
    folder = run.folder

    def is_said(*options):
        notes = answer("evaluate", f"run={folder}", "generate=0", "baselines=false", *options)["notes"]
        return any("chose these weights" in note for note in notes)

    assert run.summary["model_chosen_by"]
    assert is_said()
    assert not is_said("checkpoint=last")
    assert not is_said(f"dataset.path={write_rows(Path('other.jsonl'), EXAMPLES)}")


def test_the_commonest_object_has_each_usual_keys_commonest_value():
    replies = ['{"a": 1, "b": "x"}', '{"a": 2, "b": "y", "rare": 0}', '{"a": 2, "b": "x"}']
    assert json.loads(commonest_answer([Example((), reply) for reply in replies])) == {"a": 2, "b": "x"}


@pytest.mark.parametrize(
    ("texts", "labels", "reason"),
    [("!?.,", "aabb", "no words"), ("abcd", "aaaa", "one label"), ("abcd", "abcd", "4 labels")],
)
def test_rows_that_tfidf_cannot_learn_from_give_a_reason(texts, labels, reason):
    tokenizer = make_tokenizer()
    examples = [Example(tokenizer.encode(text), label) for text, label in zip(texts, labels, strict=True)]
    with pytest.raises(NoBaseline, match=reason):
        tfidf_answers(examples, [examples[0].prompt], tokenizer)


def test_a_frame_takes_off_only_what_a_prompt_shares_with_it():
    tokenizer = make_tokenizer()
    frame = Frame.shared_by([tokenizer.encode(f"one two {text} sun moon") for text in ("cat", "dog bird")])
    assert frame.message_in(tokenizer.encode("one two red sun moon"), tokenizer) == "red"
    assert frame.message_in(tokenizer.encode("one red star moon"), tokenizer) == "red star"
