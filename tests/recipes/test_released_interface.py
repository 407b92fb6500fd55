import shutil

import pytest

from recipes.config.presets import ROOT
from tests.support import forked


@pytest.mark.processes
def test_a_program_written_against_the_release_runs(tiny_model):
    shutil.copytree(tiny_model, "tiny")
    shutil.copy(ROOT / "tests" / "fixtures" / "released_program.py", ".")
    assert forked.python("-m", "released_program").stdout.endswith("It holds.\n")
