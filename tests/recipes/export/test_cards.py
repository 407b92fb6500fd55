"""What describes a model to people and to Ollama keeps the user's text as text."""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from recipes.export.gguf.modelfile import write_modelfile
from tests.support.commands import command
from tests.support.pictures import picture, picture_run
from tests.support.runs import train_here
from tests.support.tiny import EXAMPLES, write_rows


@pytest.mark.parametrize(("adapter", "library"), [("dora", "peft"), ("none", "transformers")])
def test_a_runs_model_has_a_card_whose_code_runs(small_run, adapter, library, capsys):
    run = train_here("sft", *small_run["sft"], f"adapter={adapter}")
    card = ModelCard.load(run.folder / "model" / "README.md")
    assert (card.data.library_name, card.data.tags) == (library, ["tunewright", "sft"])
    assert f"{run.summary['eval_after']['loss']:.4f} after" in card.text
    assert "More Information Needed" not in card.text
    exec(textwrap.dedent(card.text.partition("## Use")[2]), {"FOLDER_OR_HUB_ID": str(run.folder / "model")})
    assert "generated_text" in capsys.readouterr().out


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("qwen3_vl", "dataset.images=ignore"),
        ("idefics3", "model.add_tokens=[" + ",".join(f"new{number}" for number in range(99)) + "]"),
        ("gemma3", "adapter=none"),
        ("gemma3", "dataset.images=ignore"),
        ("qwen3_vl", "adapter.vision=true"),
    ],
    ids=lambda value: value[:21],
)
def test_the_cards_of_a_model_for_images_name_their_packages_and_their_code_runs(family, setting, capsys):
    run = train_here("sft", *picture_run(family), setting, "train.max_steps=1")
    command("export", f"run={run.folder}", "force=true")
    picture(0).save("a.png")
    has_images = "ignore" not in setting
    for folder in (run.folder / "model", run.folder / "merged"):
        usage = (folder / "README.md").read_text().partition("## Use")[2].partition("## Serve")[0]
        code = textwrap.dedent(usage)
        assert ("torchvision" in code) == has_images
        assert ("pip install torch transformers peft" in code) == (folder / "adapter_config.json").exists()
        if has_images and family == "qwen3_vl" and not importlib.util.find_spec("torchvision"):
            continue  # its processor does not load without

        capsys.readouterr()
        exec(code, {"FOLDER_OR_HUB_ID": str(folder), "FILE": "a.png", "QUESTION": "cat"})
        assert capsys.readouterr().out.strip()


def test_control_characters_are_spelt_out_in_every_card(tiny_model):
    rows = write_rows(Path("a\x1b[31m\u202e.jsonl"), EXAMPLES)
    run = train_here("sft", f"model.name={tiny_model}", f"dataset.path={rows}", "dataset.system_prompt=be\x07 kind")
    command("export", f"run={run.folder}")
    for folder in ("model", "merged"):
        card = (run.folder / folder / "README.md").read_text()
        assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", card)
        assert r"`a\x1b[31m\u202e.jsonl`" in card
        assert r"`be\x07 kind`" in card


@pytest.mark.parametrize("token", ['Say "hi"', 'Wrap it in """ and """ again', '"Quoted"\n\tFROM x', 'End in """'])
def test_a_modelfile_holds_a_stop_token_with_quotes(token):
    write_modelfile(Path(), [token], "T", {})
    assert Path("Modelfile").read_text().endswith(f'"""T"""\nPARAMETER stop """{token}"""\n')


@pytest.mark.parametrize("token", ['a """\nFROM other', 'a """\u200d \nFROM other', "a\xa0b"])
def test_a_stop_token_that_a_modelfile_cannot_hold_is_left_out(token):
    write_modelfile(Path(), [token], "T", {})
    assert Path("Modelfile").read_text() == 'FROM ./model.gguf\nTEMPLATE """T"""\n'
