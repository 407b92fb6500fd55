import io
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from recipes.core.errors import UserError
from recipes.inference.conversation import Conversation
from tests.support.commands import answer, command, refusal
from tests.support.runs import train_here
from tests.support.tiny import make_tokenizer, write_rows

BY_HEART = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=100", "dataset.eval_fraction=0"]
ODD = "[red]星\x1b[2J"


def chat_of(system, *texts):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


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


def test_the_first_turns_give_way_when_there_is_no_room():
    tokenizer = make_tokenizer()
    conversation = Conversation(tokenizer, "salt", {}, True, 45, [("red " * 20, "cat"), ("dog", "bird")])
    ids, left_out = conversation.prompt("sun")
    assert left_out == 1
    assert [word for word in ("salt", "red", "dog", "sun") if word in tokenizer.decode(ids)] == ["salt", "dog", "sun"]
    with pytest.raises(UserError, match="has room for 45"):
        conversation.prompt("sun " * 50)


def test_a_prompt_that_ends_in_a_blank_line_is_tokenized_as_in_training(tiny_model):
    rows = [f"dataset.path={write_rows(Path('a.jsonl'), [chat_of(None, 'red', 'cat')])}", "model.chat_template=llama3"]
    (row,) = answer("preview", f"model.name={tiny_model}", *rows)["rows"]
    folder = train_here("sft", f"model.name={tiny_model}", *rows).folder
    prompt, _ = Conversation(AutoTokenizer.from_pretrained(folder / "model"), None, {}, True, None).prompt("red")
    assert prompt == [token for token, label in zip(row["input_ids"], row["labels"], strict=True) if label == -100]


def test_after_plain_text_it_goes_on_from_the_text(tiny_model):
    Path("story.txt").write_text("red cat sun moon")
    result = train_here("sft", f"model.name={tiny_model}", "dataset.path=story.txt", *BY_HEART)
    assert command("chat", f"run={result.folder}", "prompt=red cat")[0] == " sun moon\n"


def test_a_model_that_learnt_not_to_think_is_asked_that_way(small_run):
    from recipes.run_folder.opening import open_run

    result = train_here("sft", *small_run["sft"], "model.chat_template=qwen3", "train.max_steps=1")
    opened = open_run({"run": str(result.folder), "base": "", "allow_code": "false"})
    prompt, _ = Conversation(opened.tokens().tokenizer, None, opened.template_options, True, None).prompt("a")
    assert opened.tokens().tokenizer.decode(prompt).endswith("</think>\n\n")
