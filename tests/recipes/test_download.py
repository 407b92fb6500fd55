"""The real hub client, against a server on this machine that serves the tiny model as the hub would."""

import json
import shlex

import pytest

from tests.support.hub import COMMIT, serving
from tests.support.runs import python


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
