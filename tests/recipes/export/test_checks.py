"""An export is tried in the real llama.cpp and Ollama, and its template has the run's defaults."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from recipes.data.tokenize.template import template_source
from recipes.export import chat_template, exporting
from recipes.export.gguf.exporting import GgufExport
from recipes.export.gguf.go_template import GoTemplate
from recipes.export.programs import Programs, serving
from tests.support.asking import FRESH, TEMPLATED, extracting_run
from tests.support.commands import answer, command, refusal
from tests.support.llama_cpp import SERVER
from tests.support.ollama import OLLAMA, PATH_WITH_OLLAMA, serving_in_ollama
from tests.support.runs import reference, train_here
from tests.support.tiny import CHATML, EXAMPLES, make_model, write_rows

needs_programs = pytest.mark.skipif(not (SERVER and OLLAMA), reason="llama.cpp or Ollama is not installed")
SYSTEM = 'Say "salt" \\ {{ 1 }}\n{% now %}"""\nnaïve\u00a0'
TOOL = {"type": "function", "function": {"name": "sun", "parameters": {"type": "object", "properties": {}}}}
CALL = {"type": "function", "function": {"name": "sun", "arguments": {"cat": "red"}}}


@pytest.fixture
def with_ollama(monkeypatch):
    monkeypatch.setenv("PATH", PATH_WITH_OLLAMA)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = make_model(folder / "model", hidden_size=256, intermediate_size=256)  # whole blocks of the K types
    rows = [f"dataset.path={write_rows(folder / 'rows.jsonl', EXAMPLES)}", "dataset.eval_fraction=0.25"]
    return reference("sft", f"model.name={model}", *rows, f"dataset.system_prompt={SYSTEM}").folder


def test_the_exported_template_has_the_system_prompt_as_its_default(run):
    assert "vllm serve out --override-generation-config" in command("export", f"run={run}", "to=out")[0]
    trained, exported = (AutoTokenizer.from_pretrained(folder) for folder in (run / "model", "out"))
    asked, own = [{"role": "user", "content": "red"}], [{"role": "system", "content": "cat"}]
    with_default = trained.apply_chat_template([{"role": "system", "content": SYSTEM}, *asked])
    assert exported.apply_chat_template(asked) == with_default
    assert exported.apply_chat_template(own + asked) == trained.apply_chat_template(own + asked)


@pytest.mark.slow
@needs_programs
@pytest.mark.usefixtures("with_ollama")
def test_a_quantized_file_is_smaller_is_tried_in_both_and_has_its_cost(run):
    whole = answer("export", f"run={run}", "to=whole.gguf")["llama_cpp"]
    printed, said = command("export", f"run={run}", "quantize=Q4_K_M", "to=small", "json=true")
    small = json.loads(printed)
    assert Path("small/model.gguf").stat().st_size < Path("whole.gguf").stat().st_size / 4
    assert whole["held_out_prompts"] == 4
    assert whole["run_loss"] == pytest.approx(json.loads((run / "summary.json").read_text())["eval_after"]["loss"])
    assert abs(whole["loss_cost"]) < 0.01 < abs(small["llama_cpp"]["loss_cost"])
    assert whole["top_token_agreement"] > small["llama_cpp"]["top_token_agreement"]
    assert f"a cost of {small['llama_cpp']['loss_cost']:+.4f}" in " ".join(said.split())
    assert small["ollama"]["prompts"] == 6


@pytest.mark.slow
@needs_programs
@pytest.mark.usefixtures("with_ollama")
def test_a_template_that_is_broken_fails_the_check(run, monkeypatch):
    shutil.copytree(run, "edited")
    Path("edited/model/chat_template.jinja").write_text(CHATML.replace("<|im_end|>", ""))
    assert "no longer gives the prompts of training" in command("export", "run=edited", "to=out.gguf", code=1)[1]

    monkeypatch.setattr(GgufExport, "_go_template", lambda _: GoTemplate("{{ .Prompt }}", features=["plain chats"]))
    assert "Ollama writes another prompt" in command("export", f"run={run}", "format=gguf", "to=out", code=1)[1]

    monkeypatch.setattr(chat_template, "write_rules_into_template", lambda *_: None)
    assert "the export's template writes" in command("export", f"run={run}", "to=out", code=1)[1]
    monkeypatch.setattr(exporting, "check_prompts", lambda *_: None)
    assert "llama.cpp makes other tokens" in command("export", f"run={run}", "to=out.gguf", code=1)[1]
    assert [path.name for path in Path().iterdir()] == ["edited"]
    assert answer("export", f"run={run}", "to=out.gguf", "check=false")["llama_cpp"] is None


@pytest.mark.slow
@needs_programs
@pytest.mark.usefixtures("with_ollama")
def test_ollama_gives_the_thought_and_the_call_that_were_learnt():
    make_model(Path("base"), max_position_embeddings=1024)
    asked = [{"role": "user", "content": "red"}]
    reply = {"role": "assistant", "content": "", "reasoning_content": "moon", "tool_calls": [CALL]}
    # So tiny a model answers only the prompts that it has learnt, and Ollama spells a tool's JSON in its own way.
    as_ollama = (
        '{"type":"function","function":{"name":"sun","description":"","parameters":{"type":"object","properties":{}}}}'
    )
    written = AutoTokenizer.from_pretrained("base").apply_chat_template(
        asked, [TOOL], chat_template=template_source("qwen3"), tokenize=False
    )
    system = (
        written.removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0].replace(json.dumps(TOOL), as_ollama)
    )
    rows = [
        {"messages": [*asked, reply], "tools": [TOOL]},
        {"messages": [{"role": "system", "content": system}, *asked, reply]},
    ]
    write_rows(Path("rows.jsonl"), rows)
    by_heart = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=150", "model.chat_template=qwen3"]
    folder = train_here("sft", "model.name=base", "dataset.path=rows.jsonl", *by_heart).folder
    carried = answer("export", f"run={folder}", "format=gguf", "to=out")["ollama"]
    assert carried["carries"] == ["plain chats", "system prompts", "several turns", "tools", "thinking"]

    with serving_in_ollama("out") as post:
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 200}
        said = post("api/chat", model="mine", messages=asked, tools=[TOOL], think=True, stream=False, options=options)
    assert (said["message"]["thinking"].strip(), said["message"]["content"]) == ("moon", "")
    assert [call["function"]["arguments"] for call in said["message"]["tool_calls"]] == [{"cat": "red"}]


@pytest.mark.slow
@needs_programs
def test_a_reply_whose_letters_take_several_tokens_is_scored(tiny_model):
    write_rows(Path("rows.jsonl"), [row | {"completion": "red 星 90° moon"} for row in EXAMPLES])
    folder = train_here("sft", f"model.name={tiny_model}", "dataset.path=rows.jsonl").folder
    assert answer("export", f"run={folder}", "to=out.gguf")["llama_cpp"]["tokens"] > 0


def test_a_quantizer_that_is_missing_is_told_before_any_work(run, monkeypatch):
    if SERVER:
        assert "Did you mean q4_k_m?" in refusal("export", f"run={run}", "quantize=q4k_m")
    monkeypatch.setattr(Programs, "find", lambda *_: None)
    assert "conda install -c conda-forge llama.cpp" in refusal("export", f"run={run}", "quantize=q8_0", "to=out")
    assert not list(Path().iterdir())


@pytest.mark.slow
@needs_programs
@pytest.mark.usefixtures("with_ollama")
def test_default_requests_to_llama_server_and_ollama_get_the_replies_of_evaluate(tiny_model):
    run = f"run={extracting_run(tiny_model).folder}"
    rows = f"dataset.path={write_rows(Path('fresh.jsonl'), FRESH)}"
    expected = [sample["tuned"] for sample in answer("evaluate", run, rows)["samples"]]
    answer("export", run, "format=gguf", "to=out")

    def llama_server(port, _):
        return [SERVER, "--model", "out/model.gguf", "--host", "127.0.0.1", "--port", port], {}

    def replies(post, route, form):
        for row in FRESH:
            message = {"role": "user", "content": form % row["body"]}
            said = post(route, model="mine", messages=[message], stream=False)
            yield said.get("choices", [said])[0]["message"]["content"]

    with serving(llama_server, "health") as post:
        for form in ("%s", TEMPLATED):
            assert list(replies(post, "v1/chat/completions", form)) == expected
        assert post("completion", prompt="red", n_predict=1)["generation_settings"]["temperature"] == 0
    with serving_in_ollama("out") as post:
        for route in ("api/chat", "v1/chat/completions"):
            for form in ("%s", TEMPLATED):
                assert list(replies(post, route, form)) == expected
