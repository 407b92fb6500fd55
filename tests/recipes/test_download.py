"""The real hub client, against a server on this machine that serves the tiny model as the hub would."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from recipes import UserError
from recipes.models.hub import fetch
from tests.support.hub import COMMIT, serving
from tests.support.runs import python


@pytest.mark.slow
@pytest.mark.processes
def test_a_cache_miss_prints_the_command_after_which_a_run_touches_no_network(small_run, tiny_model):
    run = ["-m", "recipes.sft", *small_run["sft"][1:], "model.name=owner/tiny"]
    with serving({"owner/tiny": tiny_model}) as hub:
        offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
        suggested = shlex.split(python(*run, env=offline, code=2).stderr.splitlines()[-1])
        report = json.loads(python(*suggested[1:], "json=true", env=hub.environment).stdout)
        assert (suggested[2], report["revision"]) == ("recipes.download", COMMIT)

        hub.requests.clear()
        python(*run, env=hub.environment)
        assert hub.requests == []


@pytest.mark.processes
def test_a_mirrors_bare_404_means_that_an_optional_file_is_missing(small_run, tiny_model):
    shutil.copytree(tiny_model, "served")
    Path("served/generation_config.json").unlink()
    with serving({"owner/tiny": Path("served").resolve()}, is_mirror=True) as hub:
        python("-m", "recipes.download", "model.name=owner/tiny", env=hub.environment)
    run = ["-m", "recipes.sft", *small_run["sft"][1:], "model.name=owner/tiny", "train.max_steps=1"]
    assert "The model is in" in python(*run, env=hub.environment | {"HF_HUB_OFFLINE": "1"}).stdout


@pytest.mark.parametrize(("status", "said"), [(429, "limits this address's requests"), (503, "it answered 503")])
def test_a_busy_hub_is_tried_again_and_then_named(status, said, tiny_model, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("recipes.models.hub.hub_is_reachable", lambda: True)
    with serving({"owner/tiny": tiny_model}) as hub:
        template = hub.environment["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": "cache"}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        hub.troubles += [status] * 99
        with pytest.raises(UserError, match=said):
            fetch("owner/tiny", "config.json", None)
        hub.troubles[:] = [status] * (len(hub.requests) - 1)
        assert fetch("owner/tiny", "config.json", None).read_bytes() == (tiny_model / "config.json").read_bytes()
