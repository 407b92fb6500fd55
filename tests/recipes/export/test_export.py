"""An export, loaded by plain transformers, is held to the model that the trainer had at its end."""

import json
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import Plugin
from tests.support.commands import answer, command, refusal
from tests.support.runs import PLAIN_SGD, copy_of, python, reference, train_here
from tests.support.tiny import make_model

pytestmark = pytest.mark.quick


class KeepsModel(Plugin):
    model = None

    def attach(self, trainer, run):
        KeepsModel.model = trainer.model


def train(recipe, *overrides):
    """The run's folder, and the logits of its live model for every token."""
    folder = train_here(recipe, *PLAIN_SGD, *overrides, plugins=[KeepsModel()]).folder
    return folder, logits_of(KeepsModel.model)


def logits_of(model):
    ids = torch.arange(model.config.vocab_size).flip(0)[:380].view(-1, 20)
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits.float()


def difference(export, logits):
    model, loading = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values())
    return (logits_of(model) - logits).abs().max().item()


TIED, TOKENS = {"tie_word_embeddings": True}, "model.chat_template=llama3"
EXPERTS = {"family": "mixtral", "num_local_experts": 4}


@pytest.mark.slow_after(5)
@pytest.mark.parametrize(
    ("shape", "overrides", "stays_tied"),
    [
        ({}, [TOKENS, "adapter=dora"], False),
        ({}, ["adapter.use_rslora=true", "adapter.rank_pattern={q_proj:4}", "adapter.modules_to_save=[norm]"], False),
        ({"attention_bias": True}, ["adapter.bias=all", "adapter.init_lora_weights=pissa"], False),
        (TIED, [TOKENS], True),
        ({}, ["quantization=nf4", "adapter=dora"], False),
        (TIED, [TOKENS, "adapter=none"], True),
        (TIED, ["adapter.modules_to_save=[lm_head]"], False),
        (TIED, ["adapter.target_modules=[embed_tokens,q_proj]"], False),
        (EXPERTS, [], False),
        ({"family": "gpt2"}, ["adapter=dora"], True),
        ({"family": "gpt2"}, ["quantization=nf4"], True),
    ],
)
def test_an_export_gives_the_runs_logits(small_run, shape, overrides, stays_tied):
    base = make_model(Path("base"), **shape)
    folder, logits = train("sft", *small_run["sft"], "model.name=base", *overrides)
    command("export", f"run={folder}", "to=out")

    assert difference("out", logits) < 1e-4
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] == stays_tied
    ours, theirs = AutoTokenizer.from_pretrained("out"), AutoTokenizer.from_pretrained(folder / "model")
    assert ours.get_vocab() == theirs.get_vocab()
    assert ours.chat_template.endswith(theirs.chat_template)
    stops = json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    assert ours.decode(stops[0]) == ("<|eot_id|>" if TOKENS in overrides else "<|im_end|>")
    if shape is EXPERTS:  # under the names that the publisher's files have, which other tools look for
        from safetensors.torch import load_file

        assert load_file("out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


LOAD_PLAINLY = """
import sys, torch
from transformers import AutoModelForCausalLM

for folder in sys.argv[1:]:
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.arange(384).flip(0)[:380].view(-1, 20)).logits
    print((logits - torch.load(f"{folder}.pt")).abs().max().item())
assert not {"recipes", "plugins", "trl"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.processes
def test_exports_load_in_a_new_process_without_their_runs(small_run, tiny_model):
    kinds = {name: ("sft", f"adapter={name}") for name in ("lora", "dora", "none")}
    for name, (recipe, override) in (kinds | {"both": ("dpo", "model.name=runs/lora")}).items():
        folder, logits = train(recipe, *small_run[recipe], override, f"output_dir=runs/{name}")
        assert difference(tiny_model, logits) > 1e-2
        torch.save(logits, f"{name}.pt")
        command("export", f"run={folder}", f"to={name}")
    Path("runs").rename("gone")
    differences = python("-c", LOAD_PLAINLY, *kinds, "both").stdout.split()
    assert list(map(float, differences)) == pytest.approx([0] * 4, abs=1e-4)


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_the_dequantized_weights_are_closer_to_a_quantized_run(small_run, quantization):
    folder, logits = train("sft", *small_run["sft"], f"quantization={quantization}")
    assert answer("export", f"run={folder}", "to=default")["merged_into"] == "dequantized"
    command("export", f"run={folder}", "to=original", "merge_into=original")
    assert difference("default", logits) < difference("original", logits)
    assert "quantization_config" not in Path("default/config.json").read_text()


@pytest.mark.parametrize("pickled", [False, True])
def test_a_base_in_shards_or_pickled_is_read_whole(small_run, pickled):
    model = AutoModelForCausalLM.from_pretrained(make_model(Path("base"))).to(torch.bfloat16)
    Path("base/model.safetensors").unlink()
    if pickled:
        torch.save(model.state_dict(), "base/pytorch_model.bin")
    else:
        model.save_pretrained("base", max_shard_size="60KB")
    folder, logits = train("sft", *small_run["sft"], "model.name=base")
    command("export", f"run={folder}")
    assert difference(folder / "merged", logits) < 1e-4
    assert (len(list(folder.glob("merged/*.safetensors"))) == 1) == pickled


def test_it_says_when_16_bits_lose_what_was_learnt(small_run):
    make_model(Path("base"), dtype="bfloat16")
    for rate, loses in (("0.5", False), ("1e-4", True)):
        folder, logits = train("sft", *small_run["sft"], "model.name=base", f"train.learning_rate={rate}")
        printed, _ = command("export", f"run={folder}", "precision=bf16")
        assert ("bf16 keeps only" in printed) == loses
        assert AutoModelForCausalLM.from_pretrained(folder / "merged").dtype == torch.bfloat16
        assert difference(folder / "merged", logits) < 0.1


@pytest.fixture
def run(small_run):
    copy_of(reference("sft", *small_run["sft"], *PLAIN_SGD, "dataset.system_prompt=a `b`"), "run")
    return "run=run"


def test_a_wrong_merge_is_caught_and_not_kept(run, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda self: None)
    assert "off the run's, so it was not kept" in command("export", run, "to=new/out", code=1)[1]
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_an_export_that_is_stopped_while_it_fills_a_folder_takes_its_files_back(run, monkeypatch):
    def rename(file, to, real=Path.rename):
        return real(file, to) if file.name != "config.json" else signal.raise_signal(signal.SIGTERM)

    Path("out").mkdir()
    monkeypatch.setattr(Path, "rename", rename)
    command("export", run, "to=out", code=130)
    assert list(Path("out").iterdir()) == []


def test_the_publishers_licence_goes_along_but_no_link_does(small_run):
    make_model(Path("base"))
    Path("base/LICENSE").write_text("terms")
    Path("secret").write_text("secret")
    Path("base/NOTICE").symlink_to("../secret")
    train_here("sft", *small_run["sft"], "model.name=base", "adapter=none", "train.max_steps=1", "output_dir=run")
    command("export", "run=run", "to=out")
    assert [file.name for file in Path("out").glob("[LN]*")] == ["LICENSE"]

    config = Path("run/model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "someone/kernel"}))
    assert "names a kernel" in refusal("export", "run=run")
    Path("run/model/adapter_config.json").write_text("{}")
    assert "is no part of the run" in refusal("export", "run=run", "allow_code=true")
    Path("run/model/chat_template.jinja").unlink()
    Path("run/model/chat_template.jinja").symlink_to("../../secret")
    assert "is a link to" in refusal("export", "run=run")


def test_a_full_disk_leaves_nothing(run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert "cannot write in out" in command("export", run, "to=out", code=1)[1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_nothing_is_written_over(run, tmp_path):
    Path("empty/.export.killed.partial").mkdir(parents=True)
    Path("empty/.export.killed.partial/lock").touch()
    command("export", run, "to=empty")
    before = {file.name: file.read_bytes() for file in Path("empty").iterdir()}
    assert "holds files already" in refusal("export", run, "to=empty")
    assert "exists already" in refusal("export", run, "to=empty/config.json")
    assert "cannot write to" in refusal("export", run, "to=empty/config.json/inside")
    assert before == {file.name: file.read_bytes() for file in Path("empty").iterdir()}

    from huggingface_hub import ModelCard

    card = ModelCard.load("empty/README.md")
    assert card.data.tags == ["tunewright", "sft"]
    assert "`` a `b` ``" in card.text
    assert str(tmp_path.parent) not in card.content + before["config.json"].decode()


@pytest.fixture
def hub(monkeypatch):
    """The hub is absent, so its client is faked, with the real one's signatures."""
    from unittest import mock

    import huggingface_hub

    api = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    api.repo_exists.return_value, api.create_repo.return_value = False, "the address"
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    monkeypatch.setenv("HF_TOKEN", "a-token-for-tests")
    return api


def test_a_push_is_private_and_replaces_nothing(run, hub):
    assert answer("export", run, "to=a", "push=me/mine")["pushed_to"] == "the address"
    hub.create_repo.assert_called_once_with("me/mine", private=True, exist_ok=True)
    hub.upload_folder.assert_called_once_with(repo_id="me/mine", folder_path=Path("a"), revision=None)

    hub.upload_folder.side_effect = OSError("the line broke")
    assert "hf upload me/mine b . --private" in command("export", run, "to=b", "push=me/mine", code=1)[1]
    assert Path("b/model.safetensors").exists()

    hub.repo_exists.return_value = True
    hub.model_info.return_value = SimpleNamespace(private=False, siblings=[SimpleNamespace(rfilename="a.safetensors")])
    assert "exists and is public" in refusal("export", run, "to=c", "push=me/mine")
    assert "holds a model already" in refusal("export", run, "to=c", "push=me/mine", "private=false")
    assert "push=your-name/my-model" in refusal("export", run, "to=c", "push=true")
    assert not Path("c").exists()
