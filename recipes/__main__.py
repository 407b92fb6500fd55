"""List the commands."""

import sys

from recipes import dpo, sft
from recipes.core.terminal import say, show_error


def main() -> int:
    if words := [word for word in sys.argv[1:] if word not in ("-h", "--help")]:
        command = words[0] if words[0] in ("sft", "dpo") else "sft"
        show_error(f"a command is a module. Write `python -m recipes.{command}`.")
        return 2
    say("Tunewright's commands. Each takes KEY=VALUE overrides, and --help.\n")
    for module in (sft, dpo):
        say(f"  python -m {module.__name__}   {(module.__doc__ or '').splitlines()[0]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
