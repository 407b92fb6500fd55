"""Servers set variables and pass on roles by themselves, and an export is still asked as it was trained."""

from pathlib import Path

import jinja2
import pytest
from transformers import AutoTokenizer

from recipes.data.examples import Chat
from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.data.tokenize.preamble import write_rules_into_template
from recipes.data.tokenize.template import template_source
from recipes.export import chat_template
from recipes.inference.prompting import Prompter
from tests.support.commands import answer, command
from tests.support.llama_cpp import SERVER, serving
from tests.support.ollama import OLLAMA, PATH_WITH_OLLAMA, serving_in_ollama
from tests.support.runs import train_here
from tests.support.tiny import make_model, make_tokenizer, write_rows

needs_programs = pytest.mark.skipif(not (SERVER and OLLAMA), reason="llama.cpp or Ollama is not installed")
BARE = [{"role": "user", "content": "red"}]
IN_PROMPT = {"role": "user", "content": "Say red!"}
DEVELOPER = {"role": "developer", "content": "star"}
SYSTEM = {"role": "system", "content": "star"}
PLAIN_ROW = {"body": "red", "answer": "cat"}
THINKING_ROW = {"body": "red", "answer": "<think>moon</think>cat"}


def trained(template, rows, *overrides):
    make_model(Path("base"), max_position_embeddings=1024)
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "dataset.prompt=Say {body}!"]
    settings = [*data, "dataset.completion={answer}", f"model.chat_template={template}", *overrides]
    return train_here("sft", "model.name=base", *settings).folder


def rendered(tokenizer, messages, **switches):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **switches)


def ollama_prompt(post, messages, **fields):
    said = post("api/chat", model="mine", messages=messages, stream=False, _debug_render_only=True, **fields)
    return said["_debug_info"]["rendered_template"]


@pytest.mark.slow
@needs_programs
@pytest.mark.parametrize(
    ("template", "thinks"),
    [
        ("qwen3", False),
        ("qwen3", True),
        ("qwen3_5_nothink", False),  # off by the template's own default, so the run stores no switch
        ("qwen3_5_nothink", True),
        ("llama3_1", False),  # it writes a date, and llama.cpp offers today's
    ],
)
def test_a_request_with_only_messages_gets_the_prompt_of_training(template, thinks, monkeypatch):
    monkeypatch.setenv("PATH", PATH_WITH_OLLAMA)
    row = THINKING_ROW if thinks else PLAIN_ROW
    run = trained(template, [row], "train.max_steps=1", "dataset.system_prompt=salt")
    assert answer("export", f"run={run}", "format=gguf", "to=out")["ollama"]["prompts"]

    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    by_default = rendered(tokenizer, [{"role": "system", "content": "salt"}, IN_PROMPT], enable_thinking=thinks)
    instructed = rendered(tokenizer, [SYSTEM, IN_PROMPT], enable_thinking=thinks)
    without_thinking = rendered(tokenizer, [SYSTEM, IN_PROMPT], enable_thinking=False)
    cases = [(BARE, by_default), ([SYSTEM, *BARE], instructed), ([DEVELOPER, *BARE], instructed)]
    with serving("out/model.gguf") as post:
        for messages, expected in cases:
            assert post("apply-template", messages=messages)["prompt"] == expected
        # What Ollama 0.30 and later send to their llama.cpp for a request without `think`, and for `think: false`.
        for switch, expected in ((True, instructed), (False, without_thinking)):
            said = post("apply-template", messages=[SYSTEM, *BARE], chat_template_kwargs={"enable_thinking": switch})
            assert said["prompt"] == expected
    with serving_in_ollama("out") as post:
        for messages, expected in cases:
            assert ollama_prompt(post, messages) == expected
        assert ollama_prompt(post, [SYSTEM, *BARE], think=False) == without_thinking


@pytest.mark.slow
@needs_programs
def test_a_run_that_learnt_both_ways_thinks_only_when_it_is_forced_to():
    rows = [PLAIN_ROW | {"answer": "dog"}, THINKING_ROW]
    run = trained("qwen3", rows, "adapter=none", "train.learning_rate=3e-3", "train.max_steps=80")
    answer("export", f"run={run}", "to=one.gguf")
    with serving("one.gguf") as post:
        by_default = post("v1/chat/completions", messages=BARE, max_tokens=40)
        forced = post(
            "v1/chat/completions", messages=BARE, max_tokens=40, chat_template_kwargs={"force_thinking": True}
        )
    assert by_default["choices"][0]["message"] == {"role": "assistant", "content": "dog"}
    message = forced["choices"][0]["message"]
    assert (message.get("reasoning_content", "").strip(), message["content"]) == ("moon", "cat")

    answer("export", f"run={run}", "to=plain")
    exported = AutoTokenizer.from_pretrained("plain")
    assert "</think>" in rendered(exported, BARE)
    assert "</think>" not in rendered(exported, BARE, enable_thinking=True)


@pytest.mark.slow
@needs_programs
def test_the_check_fails_a_file_that_llama_cpp_would_ask_to_think(monkeypatch):
    run = trained("qwen3", [PLAIN_ROW], "train.max_steps=1")
    monkeypatch.setattr(chat_template, "ignore_server_variables", lambda *_: None)
    assert "llama.cpp makes other tokens" in command("export", f"run={run}", "to=one.gguf", code=1)[1]


@pytest.mark.slow
@needs_programs
def test_a_template_with_no_place_for_a_system_message_takes_one_as_serve_does():
    run = trained("gemma", [PLAIN_ROW], "train.max_steps=1")
    answer("export", f"run={run}", "to=one.gguf")
    answer("export", f"run={run}", "to=plain")
    with serving("one.gguf") as post:
        in_llama_cpp = post("apply-template", messages=[DEVELOPER, *BARE])["prompt"]
    assert "user\nstar\n\nSay red!<end_of_turn>" in in_llama_cpp
    assert rendered(AutoTokenizer.from_pretrained("plain"), [DEVELOPER, *BARE]) == in_llama_cpp


@pytest.mark.slow
@needs_programs
def test_after_a_run_on_plain_text_a_message_is_continued(monkeypatch):
    monkeypatch.setenv("PATH", PATH_WITH_OLLAMA)
    make_model(Path("base"), template=template_source("qwen3"))
    rows = f"dataset.path={write_rows(Path('rows.jsonl'), [{'text': 'red cat sun'}])}"
    run = train_here("sft", "model.name=base", rows, "adapter=none", "train.learning_rate=3e-3", "train.max_steps=40")
    answer("export", f"run={run.folder}", "format=gguf", "to=out")
    with serving("out/model.gguf") as post:
        said = post("v1/chat/completions", messages=BARE, max_tokens=10)
    assert said["choices"][0]["message"]["content"].strip() == "cat sun"
    with serving_in_ollama("out") as post:
        assert ollama_prompt(post, BARE) == "red"


@pytest.mark.parametrize("system_prompt", ["salt", None])
@pytest.mark.parametrize("template", ["chatml", "qwen3", "llama3_1", "gemma3", "gptoss"])
def test_a_developer_message_is_the_callers_system_message(template, system_prompt):
    rules = PromptRules(system_prompt, PromptTemplate(("Say ", "!")))
    exported = make_tokenizer(template_source(template))
    write_rules_into_template(rules, exported)
    expected = Prompter(make_tokenizer(template_source(template)), rules).text(Chat([SYSTEM, *BARE]))
    assert "star" in expected
    assert rendered(exported, [DEVELOPER, *BARE]) == expected


def test_a_template_for_text_gains_no_loop_that_makes_vllm_send_parts():
    """vLLM gives content as a list of parts to a template that loops over something named `content`."""
    exported = make_tokenizer(template_source("qwen3"))
    write_rules_into_template(PromptRules("salt", PromptTemplate(("Say ", "!"))), exported)
    loops = list(jinja2.Environment(autoescape=True).parse(exported.chat_template).find_all(jinja2.nodes.For))
    assert loops
    assert [loop.iter for loop in loops if "'content'" in repr(loop.iter)] == []
