"""Tab completion, typed into a real bash."""

import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import refusal
from tests.support.runs import with_tests

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("hydra_project")]


def completed(install, lines):
    """Type each line and a tab into an interactive bash, and return the lines as bash has completed them."""
    terminal, shells_end = pty.openpty()
    environment = with_tests({"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TERM": "dumb"})
    bash = subprocess.Popen(
        ["bash", "--norc", "--noprofile", "-i"],
        stdin=shells_end,
        stdout=shells_end,
        stderr=shells_end,
        env=environment | {"HISTFILE": os.devnull, "INPUTRC": os.devnull},
        start_new_session=True,
    )
    os.close(shells_end)

    def read_until(marker):
        seen = b""
        while marker not in seen:
            assert select.select([terminal], [], [], 120)[0], seen
            seen += os.read(terminal, 4096)

    try:
        os.write(terminal, f'eval "$({install} -sc install=bash)"; echo rea""dy\n'.encode())
        for line in lines:
            read_until(b"ready")
            # Ctrl-A goes to the start of the completed line, to have it written down and not run.
            os.write(terminal, f'{line}\t; echo rea""dy\x01echo >> completed \n'.encode())
        read_until(b"ready")
    finally:
        bash.kill()
        bash.wait()
        os.close(terminal)
    return Path("completed").read_text().splitlines()


@pytest.mark.parametrize(
    ("install", "expected"),
    [
        (
            "tunewright",
            {
                "tunewright dis": "tunewright distill",
                "tunewright sft train.learning_r": "tunewright sft train.learning_rate=",
                "tunewright sft model=qwen3_0": "tunewright sft model=qwen3_0_6b",
                "tunewright dpo notes=数据 train.adam_eps": "tunewright dpo notes=数据 train.adam_epsilon=",
                "tunewright plan -cn project paths.d": "tunewright plan -cn project paths.data=",
                "tunewright sft +experiment=tick": "tunewright sft +experiment=tickets",
            },
        ),
        ("python -m recipes.sft", {"python -m recipes.dpo train.bet": "python -m recipes.dpo train.beta="}),
    ],
)
def test_a_tab_completes_commands_keys_and_presets(install, expected):
    assert completed(install, list(expected)) == list(expected.values())


def test_a_wrong_request_is_answered_with_the_right_one():
    assert "-sc install=bash" in refusal("sft", "-sc")
