"""Every command, and every export, asks a run as it was trained."""

import csv
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.data.examples import IMAGE, Chat
from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.data.rules_of_run import classes_of
from recipes.data.tokenize.preamble import write_rules_into_template
from recipes.inference.classes import classify
from recipes.inference.prompting import Prompter
from recipes.run_folder.opening import open_run
from tests.support.asking import FRESH, SYSTEM, TEMPLATED, extracting_run
from tests.support.commands import answer, command, refusal
from tests.support.families import make_published, published_class
from tests.support.likelihood import log_probability
from tests.support.runs import copy_of, train_here
from tests.support.server import served
from tests.support.tiny import WORDS, make_model, make_tokenizer, words, write_rows

pytestmark = pytest.mark.quick


def said(role, content):
    return {"role": role, "content": content}


def predictions(run, rows, *more):
    write_rows(Path("in.jsonl"), rows)
    Path("out.jsonl").unlink(missing_ok=True)
    answer("predict", f"run={run.folder}", "dataset.path=in.jsonl", "to=out.jsonl", *more)
    return [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]


def plain_replies(run, messages):
    """Of the plain model, given the whole prompt by hand."""
    model = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder / "model")
    for chat in messages:
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**asked, max_new_tokens=16, do_sample=False)[0, asked["input_ids"].shape[1] :]
        yield tokenizer.decode(ids, skip_special_tokens=True)


def test_chat_predict_and_evaluate_give_the_replies_of_the_training_prompt(tiny_model):
    run, bodies = extracting_run(tiny_model), [row["body"] for row in FRESH]
    expected = list(plain_replies(run, ([said("system", SYSTEM), said("user", TEMPLATED % body)] for body in bodies)))
    assert sum(reply == row["answer"] for reply, row in zip(expected, FRESH, strict=True)) > len(FRESH) / 2
    assert list(plain_replies(run, ([said("user", body)] for body in bodies))) != expected

    shapes = [
        FRESH,
        [{"prompt": row["body"], "completion": row["answer"]} for row in FRESH],
        [row | {"body": TEMPLATED % row["body"]} for row in FRESH],
        [{"messages": [said("user", TEMPLATED % row["body"]), said("assistant", row["answer"])]} for row in FRESH],
    ]
    for rows in shapes:
        assert predictions(run, rows) == expected
    for rows in shapes[:2]:
        found = answer("evaluate", f"run={run.folder}", f"dataset.path={write_rows(Path('new.jsonl'), rows)}")
        assert [sample["tuned"] for sample in found["samples"]] == expected
    for message in (bodies[0], TEMPLATED % bodies[0]):
        assert answer("chat", f"run={run.folder}", f"prompt={message}")["reply"] == expected[0]


def test_a_message_in_a_column_of_another_name_gets_advice_that_works(tiny_model):
    run, rows = extracting_run(tiny_model), [{"mail": row["body"], "sender": "cat"} for row in FRESH]
    data = f"dataset.path={write_rows(Path('mails.jsonl'), rows)}"
    error = refusal("predict", f"run={run.folder}", data, "to=out.jsonl")
    assert "dataset.columns.prompt=YOURS" in error
    assert "tunewright reply" not in error
    assert predictions(run, rows, "dataset.columns.prompt=mail") == predictions(run, FRESH)


@pytest.mark.processes
def test_serve_gives_them_too_and_a_callers_system_message_wins(tiny_model):
    run = extracting_run(tiny_model)
    with served(f"run={run.folder}") as client:

        def ask(*messages):
            return client.chat.completions.create(model="tuned", messages=messages)

        replies = [ask(said("user", row["body"])) for row in FRESH]
        assert [reply.choices[0].message.content for reply in replies] == predictions(run, FRESH)
        whole = ask(said("system", SYSTEM), said("user", TEMPLATED % FRESH[0]["body"]))
        own = ask(said("system", f"{SYSTEM} salt salt"), said("user", FRESH[0]["body"]))
    assert whole.usage.prompt_tokens == replies[0].usage.prompt_tokens == own.usage.prompt_tokens - 2


def test_an_export_is_greedy_and_its_template_alone_writes_the_training_prompt(tiny_model):
    run = copy_of(extracting_run(tiny_model), "run")
    publishers = Path("run/model/generation_config.json")
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    publishers.write_text(json.dumps(json.loads(publishers.read_text()) | sampling))
    answer("export", "run=run", "to=merged")
    generate = transformers.pipeline("text-generation", model="merged")
    replies = [generate([said("user", row["body"])])[0]["generated_text"][-1]["content"] for row in FRESH]
    assert replies == predictions(run, FRESH)
    answer("export", "run=run", "to=as-published", "sampling=true")
    assert json.loads(Path("as-published/generation_config.json").read_text()).items() >= sampling.items()


def test_a_run_of_the_release_gets_its_prompt_from_its_settings(tiny_model):
    run = copy_of(extracting_run(tiny_model), "run")
    record = yaml.safe_load(Path("run/config.yaml").read_text())
    record["dataset"]["system_prompt"] = record["run"].pop("system_prompt")
    del record["run"]["prompt_pieces"], record["run"]["longest_reply"]
    Path("run/config.yaml").write_text(yaml.safe_dump(record))
    assert answer("chat", "run=run", f"prompt={FRESH[0]['body']}")["reply"] == predictions(run, FRESH[:1])[0]


def test_a_system_message_that_only_some_rows_have_is_no_default(tiny_model):
    rows = [{"system": "salt", "prompt": f"#{n}", "completion": words(n, 2)} for n in range(8)]
    rows[0]["system"] = ""
    data = f"dataset.path={write_rows(Path('rows.jsonl'), rows)}"
    run = train_here("sft", f"model.name={tiny_model}", data, "train.max_steps=1")
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["run"]["system_prompt"] is None


TEXT = st.text('ab \n"\\é{}%', max_size=6) | st.sampled_from(["OPENING", "FILLED", "{{ 1 }}", "-%}"])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(TEXT, min_size=2, max_size=3).filter(lambda pieces: "".join(pieces).strip()), TEXT)
def test_an_exports_template_applies_a_prompt_once_as_the_commands_do(pieces, message):
    rules, tokenizer = PromptRules("salt", PromptTemplate(("#" + pieces[0], *pieces[1:]))), make_tokenizer()
    ours, bare = Prompter(make_tokenizer(), rules), Chat([said("user", message)])
    write_rules_into_template(rules, tokenizer)
    expected = ours.text(bare)
    assert "#" + message.join(pieces) in expected
    for chat in (bare, rules.applied(bare)):
        assert tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, tokenize=False) == expected
        assert ours.text(chat) == expected


def test_an_image_stays_in_front_of_the_prompt():
    template = PromptTemplate(("Read: ", "?"))
    assert (
        template.applied_once(f"{IMAGE}this") == template.applied_once(f"{IMAGE}Read: this?") == f"{IMAGE}Read: this?"
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "lfm2", "gemma3", "granitemoehybrid"])
def test_the_likeliest_class_is_found_where_the_likeliest_first_token_leads_elsewhere(family):
    folder = make_published(Path("base"), family, initializer_range=0.3)
    model = published_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    model.generation_config.eos_token_id, draw = [3], random.Random(0)
    classes = {str(n): [*draw.choices(range(10, 14), k=draw.randint(1, 3)), 3] for n in range(40)}
    classes = {name: tokens for tokens, name in {tuple(tokens): name for name, tokens in classes.items()}.items()}
    prompts = [draw.choices(range(4, 300), k=2 + n) for n in range(6)]

    found, quick = classify(model, prompts, classes, needs_probability=True), classify(model, prompts, classes)
    missed_by_a_greedy_walk = 0
    for prompt, (name, probability), (quick_name, _) in zip(prompts, found, quick, strict=True):
        shares = torch.tensor([log_probability(model, prompt, tokens) for tokens in classes.values()]).softmax(0)
        assert name == quick_name == list(classes)[shares.argmax()]
        assert probability == pytest.approx(float(shares.max()), abs=5e-4)
        first = max({tokens[0] for tokens in classes.values()}, key=lambda one: log_probability(model, prompt, [one]))
        missed_by_a_greedy_walk += first != classes[name][0]
    assert missed_by_a_greedy_walk or family != "llama"  # the others are here for their caches


def labelled(tiny_model, replies, column="answer"):
    rows = [{"text": f"{n} {words(n, 2)}", column: replies[n % len(replies)]} for n in range(24)]
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", f"dataset.completion={{{column}}}"]
    return train_here("sft", f"model.name={tiny_model}", *data, "dataset.prompt={text}", "train.max_steps=1"), rows


@pytest.mark.parametrize(
    ("replies", "column", "are_classes"),
    [
        (["2", "3", "5"], "answer", False),
        (["$5", "$7.50", "$12"], "label", False),
        (["3 days", "1 day", "2 weeks"], "answer", False),
        (["0", "1", "2"], "label", True),
        (["2xx", "4xx", "5xx"], "label", True),
        (["1 star", "2 stars", "3 stars"], "category", True),
        (["0", "1"], "spam", True),
        (["2FA reset", "billing", "404"], "answer", True),
    ],
)
def test_quantities_are_not_classes(tiny_model, replies, column, are_classes):
    run = open_run({"run": str(labelled(tiny_model, replies, column)[0].folder), "base": "", "allow_code": "false"})
    assert classes_of(run) == (sorted(replies) if are_classes else [])


@pytest.mark.processes
def test_a_model_that_has_hardly_learnt_its_classes_answers_with_one_in_every_command(tiny_model):
    run, rows = labelled(tiny_model, ["sun", "sun moon", "cat"])
    expected, texts = predictions(run, rows), [row["text"] for row in rows]
    assert set(expected) <= {"sun", "sun moon", "cat"}
    assert not set(predictions(run, rows, "classes=false", "max_new_tokens=4")) & set(expected)
    scored = answer("evaluate", f"run={run.folder}", "dataset.path=rows.jsonl")
    assert [sample["tuned"] for sample in scored["samples"]] == expected
    assert answer("chat", f"run={run.folder}", f"prompt={texts[0]}")["reply"] == expected[0]
    with served(f"run={run.folder}") as client:

        def ask(text, **options):
            return client.chat.completions.create(model="tuned", messages=[said("user", text)], **options)

        with ThreadPoolExecutor(8) as pool:
            assert [reply.choices[0].message.content for reply in pool.map(ask, texts)] == expected
        entries = ask(texts[0], logprobs=True).choices[0].logprobs.content
        assert "".join(entry.token for entry in entries) == expected[0]
        assert all(entry.logprob < 0 for entry in entries)
        assert "".join(piece.choices[0].delta.content or "" for piece in ask(texts[0], stream=True)) == expected[0]
        sampled = {ask(texts[0], temperature=5, seed=seed).choices[0].message.content for seed in range(12)}
    assert len(sampled) > 1
    assert sampled <= {"sun", "sun moon", "cat"}


def test_the_export_of_a_classifier_says_that_its_answers_are_free_and_lists_no_label(tiny_model):
    run, _ = labelled(tiny_model, ["sun", "sun moon", "cat"])
    assert "classes=false" in command("export", f"run={run.folder}", "to=merged")[0]
    card = Path("merged/README.md").read_text()
    assert "one of 3 labels" in card
    assert "sun moon" not in card


def test_a_cut_reply_is_marked(tiny_model):
    run = extracting_run(tiny_model)
    data = [f"run={run.folder}", f"dataset.path={write_rows(Path('in.jsonl'), FRESH[:2])}"]
    answer("predict", *data, "to=out.csv", "max_new_tokens=1")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert [row["cut"] for row in csv.DictReader(file)] == ["true", "true"]
    assert [sample["ended"] for sample in answer("evaluate", *data, "max_new_tokens=1")["samples"]] == [False, False]
    assert answer("chat", data[0], "prompt=red", "max_new_tokens=1")["ended"] is False


@pytest.mark.slow
def test_a_reply_may_be_as_long_as_its_reference():
    model = make_model(Path("long"), max_position_embeddings=4096, eos_token_id=3)
    row = {"prompt": "go", "completion": " ".join([WORDS[0]] * 1100)}
    data = f"dataset.path={write_rows(Path('rows.jsonl'), [row])}"
    run = train_here(
        "sft", f"model.name={model}", data, "adapter=none", "train.max_steps=10", "train.learning_rate=3e-3"
    )
    (sample,) = answer("evaluate", f"run={run.folder}", data)["samples"]
    assert len(sample["tuned"].split()) > 1100 < len(predictions(run, [row])[0].split())


def test_a_later_stage_is_asked_with_the_earlier_prompt_if_its_rows_have_those_words(tiny_model, capsys):
    earlier = extracting_run(tiny_model)
    for text, is_inherited in ((TEMPLATED, True), ("%s", False)):
        pairs = [{"prompt": text % row["body"], "chosen": row["answer"], "rejected": "cat"} for row in FRESH]
        data = f"dataset.path={write_rows(Path('pairs.jsonl'), pairs)}"
        later = train_here("dpo", f"model.name={earlier.folder}", data, "train.max_steps=1")
        assert ("lack those words" in " ".join(capsys.readouterr().out.split())) != is_inherited
        raw = [{"prompt": row["body"]} for row in FRESH]
        assert (predictions(later, raw) == predictions(earlier, raw)) == is_inherited


def test_a_new_prompt_replaces_that_of_an_export_which_is_trained_on(tiny_model):
    answer("export", f"run={extracting_run(tiny_model).folder}", "to=first")
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), FRESH)}", "dataset.completion={answer}"]
    later = train_here("sft", "model.name=first", *data, "dataset.prompt=New: {body}", "train.max_steps=1")
    answer("export", f"run={later.folder}", "to=second")
    for folder, message in ((later.folder / "model", "New: red"), ("second", "red")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template([said("user", message)], tokenize=False)
        assert "user\nNew: red<" in text
        assert SYSTEM in text


def test_an_exports_template_puts_the_prompt_around_all_parts_of_a_message_together():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for part in messages[0]['content'] %}{{ part.get('text', '@') }}{% endfor %}"
    write_rules_into_template(PromptRules(template=PromptTemplate(("Read: ", "?"))), tokenizer)
    for texts, expected in ((("a", "b"), "@Read: ab?"), (("Read: a", "b?"), "Read: a@b?")):
        parts = [{"type": "text", "text": texts[0]}, {"type": "image"}, {"type": "text", "text": texts[1]}]
        assert tokenizer.apply_chat_template([said("user", parts)], tokenize=False) == expected
