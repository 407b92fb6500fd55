"""Runs `tunewright COMMAND ...` as `python -m recipes.COMMAND ...`. Without a command, it lists the commands."""

import os
import runpy
import sys
from importlib import metadata

from recipes.core.errors import UserError, did_you_mean
from recipes.terminal.console import SCRIPT_VARIABLE, say, show_error

COMMANDS = {
    "sft": "Fine-tune a language model on examples.",
    "dpo": "Tune it on pairs of a better and a worse reply.",
    "kto": "Tune it on replies that are marked good or bad.",
    "distill": "Teach it what a larger model would say.",
    "grpo": "Tune it on its own replies, by a reward that a program gives.",
    "preview": "Show what the model will see and learn.",
    "plan": "Say whether a run fits, and how.",
    "download": "Cache a run's model and data, for nodes with no network.",
    "doctor": "Check this machine.",
    "evaluate": "Score a run beside the model that it began from.",
    "suspects": "List the rows that are probably wrong.",
    "tune": "Search for better settings within a budget.",
    "chat": "Talk to a run's model.",
    "predict": "Answer every row of a file.",
    "serve": "Offer a run's model through OpenAI's chat API.",
    "export": "Merge a run into one model that any tool loads.",
    "runs": "List a folder's runs, with their state, figure, tags and size.",
    "report": "Write one HTML page for a run or a sweep.",
}


def main() -> int:
    """Run the `tunewright` script. Record its path, so that the commands which we suggest start with the script too."""
    os.environ[SCRIPT_VARIABLE] = sys.argv[0]
    return run_named_command(shown_as="tunewright ")


def run_named_command(shown_as: str) -> int:
    """Run the command or recipe file that the first argument names, and return the exit code.

    `shown_as` is what the help prints before each command's name.
    """
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"recipes.{name}", run_name="__main__", alter_sys=True)
    elif name.endswith(".py"):
        from recipes.pipeline import run_as_command

        del sys.argv[1]
        run_as_command(name)
    elif name in ("-sc", "--shell-completion"):
        return _complete(sys.argv[2:])
    elif name == "--version":
        say(f"tunewright {metadata.version('tunewright')}")
    elif name in ("-h", "--help"):
        _list_commands(shown_as)
    else:
        show_error(f"{name} is not a command.{did_you_mean(name, COMMANDS)} They are {', '.join(COMMANDS)}.")
        return 2
    return 0


def _complete(arguments: list[str]) -> int:
    """Answer a shell's request about tab completion, and return the exit code."""
    from recipes.cli.completion import shell_completion

    try:
        shell_completion(arguments, COMMANDS)
    except UserError as error:
        show_error(error)
        return error.exit_code
    return 0


def _list_commands(shown_as: str) -> None:
    say("Tunewright's commands. Each takes KEY=VALUE overrides, and --help.\n")
    for command, description in COMMANDS.items():
        say(f"  {shown_as}{command:10}{description}")
    say("\nA recipe of your own is a command too: name its .py file.")


if __name__ == "__main__":
    sys.exit(run_named_command(shown_as="python -m recipes."))
