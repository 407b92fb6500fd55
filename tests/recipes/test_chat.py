"""`chat`, with one prompt, with piped text and in a conversation."""

import io
import itertools
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from recipes.core.errors import UserError
from recipes.data.prompt_rules import PromptRules
from recipes.inference import generation
from recipes.inference.conversation import Conversation
from recipes.inference.prompting import Prompter
from tests.support.commands import answer, command, refusal
from tests.support.runs import train_here
from tests.support.tiny import make_tokenizer, write_rows

pytestmark = pytest.mark.quick
BY_HEART = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=100", "dataset.eval_fraction=0"]
ODD = "[red]星\x1b[2J"


def chat_of(system, *texts):
    """Return a row with an optional system message, in which the user and the assistant take turns to say `texts`."""
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    for role, text in zip(itertools.cycle(["user", "assistant"]), texts):
        messages.append({"role": role, "content": text})
    return {"messages": messages}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Its replies depend on the system prompt and on the earlier turns, and end on a token that the base lacks."""
    folder = tmp_path_factory.mktemp("chat")
    rows = [chat_of(None, "red", "cat", "two", "moon"), chat_of(None, "two", ODD), chat_of("blue", "red", "dog")]
    data = [f"dataset.path={write_rows(folder / 'rows.jsonl', rows)}", "dataset.system_prompt=salt"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        train_here(
            "sft",
            f"model.name={tiny_model}",
            "model.chat_template=gemma",
            *data,
            *BY_HEART,
            f"output_dir={folder}/run",
        )
    return f"run={folder}/run"


def test_one_answer_is_all_that_is_printed(run):
    assert command("chat", run, "prompt=red") == ("cat\n", "")
    assert command("chat", run, stdin=io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfred\r\n"))) == ("cat\n", "")
    assert command("chat", run, "prompt=red", "system_prompt=blue")[0] == "dog\n"
    assert command("chat", run, "prompt=two")[0] == "[red]星\\x1b[2J\n"
    assert "nothing to answer" in refusal("chat", run)


def test_the_base_model_answers_beside_it(run):
    said = answer("chat", run, "prompt=red", "compare=true", "max_new_tokens=5")
    assert (said["reply"], said["ended"]) == ("cat", True)
    assert said["base"]["reply"] != "cat"
    printed, notes = command("chat", run, "prompt=red", "compare=true", "max_new_tokens=5")
    assert printed.startswith("tuned: cat\nbase: ")
    assert "base model's reply had not ended after 5 tokens" in notes


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_conversation_remembers_until_it_starts_again(run):
    printed, errors = command("chat", run, stdin=Terminal(f"red\n{'x' * 300}\ntwo\n/new\n/help\ntwo\n/exit\nred\n"))
    assert [turn.strip()[:15] for turn in printed.split("\n> ")[1:]] == [
        "cat",
        "",
        "moon",
        "",
        "/new starts aga",
        "[red]星\\x1b[2J",
        "",
    ]
    assert "Shorten it" in errors


@pytest.fixture
def asked(monkeypatch):
    """The tokens of each prompt that reaches the model."""
    prompts, decode = [], generation.decode

    def watched(model, batch, *arguments, **options):
        prompts.extend(map(list, batch))
        return decode(model, batch, *arguments, **options)

    monkeypatch.setattr(generation, "decode", watched)
    return prompts


def test_the_first_turns_give_way_when_there_is_no_room():
    tokenizer = make_tokenizer()
    prompter = Prompter(tokenizer, PromptRules("salt"))
    conversation = Conversation(prompter, True, 45, turns=[("red " * 20, "cat"), ("dog", "bird")])
    ids, left_out = conversation.prompt("sun")
    assert left_out == 1
    assert [word for word in ("salt", "red", "dog", "sun") if word in tokenizer.decode(ids)] == ["salt", "dog", "sun"]
    with pytest.raises(UserError, match="has room for 45"):
        conversation.prompt("sun " * 50)


def test_a_prompt_that_ends_in_a_blank_line_is_tokenized_as_in_training(tiny_model, asked):
    rows = [f"dataset.path={write_rows(Path('a.jsonl'), [chat_of(None, 'red', 'cat')])}", "model.chat_template=llama3"]
    (row,) = answer("preview", f"model.name={tiny_model}", *rows)["rows"]
    folder = train_here("sft", f"model.name={tiny_model}", *rows).folder
    answer("chat", f"run={folder}", "prompt=red", "max_new_tokens=1")
    assert asked[-1] == [token for token, label in zip(row["input_ids"], row["labels"], strict=True) if label == -100]


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('no system role') }}"], ids=["dropped", "refused"])
def test_a_system_prompt_that_the_template_has_no_place_for_is_given_as_predict_gives_it(on_system, tiny_model, asked):
    Path("t.jinja").write_text(
        "{% for said in messages %}{% if said.role == 'system' %}" + on_system + "{% else %}"
        "<|im_start|>{{ said.role }}\n{{ said.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    rows = f"dataset.path={write_rows(Path('a.jsonl'), [chat_of(None, 'red', 'cat')])}"
    folder = train_here("sft", f"model.name={tiny_model}", rows, "model.chat_template=t.jinja").folder
    answer("predict", f"run={folder}", rows, "dataset.system_prompt=salt", "to=out.jsonl", "max_new_tokens=1")
    answer("chat", f"run={folder}", "prompt=red", "system_prompt=salt", "max_new_tokens=1")
    assert asked[-1] == asked[-2]
    assert "salt" in make_tokenizer().decode(asked[-1])


def test_text_to_go_on_from_is_not_closed_by_a_tokenizer_that_adds_its_end_token(small_run, asked):
    folder = train_here("sft", *small_run["sft"], "train.max_steps=1").folder
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    ends = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    tokenizer.save_pretrained(folder / "model")
    answer("chat", f"run={folder}", "prompt=red", "mode=text", "max_new_tokens=1")
    assert tokenizer.decode(asked[-1]) == "<s>red"


def test_after_plain_text_it_goes_on_from_the_text(tiny_model):
    Path("story.txt").write_text("red cat sun moon")
    result = train_here("sft", f"model.name={tiny_model}", "dataset.path=story.txt", *BY_HEART)
    assert command("chat", f"run={result.folder}", "prompt=red cat")[0] == " sun moon\n"


def test_a_model_that_learnt_not_to_think_is_asked_that_way(small_run, asked):
    folder = train_here("sft", *small_run["sft"], "model.chat_template=qwen3", "train.max_steps=1").folder
    answer("chat", f"run={folder}", "prompt=a", "max_new_tokens=1")
    assert AutoTokenizer.from_pretrained(folder / "model").decode(asked[-1]).endswith("</think>\n\n")
