"""Check and time everything on a GPU that is at hand only briefly. It needs no network and no extra.

    python benchmarks/borrowed_gpu.py --data FOLDER --to FOLDER [--unsloth PYTHON] [PART ...]

--data has alpaca_en_demo.json and dpo_en_demo.json. The parts are, in order and with their limits in seconds:

    correctness  240   `doctor train=true`, `pytest -m gpu`, and the fast path's rounding against fp32
    speed        520   QLoRA of an 8B by SFT and DPO, beside Unsloth and TRL
    small        200   a 0.6B in large steps and in small ones, beside the same two
    memory       200   the plan against the real peak, and the 8B under a cap of 10 GiB
    generation   160   GRPO beside TRL, and predict beside a plain loop

Each part writes Markdown to PART.md as it goes, and the output of a trial that fails to errors.log. Such a trial does
not stop the others. One that the limit cuts off is listed as such. Exits with 1 after any failure or missed target.
"""

import argparse
import importlib.util
import platform
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from bench import HERE, Bench, NoResult, add_gpu_options
from gpu_generation import generation
from gpu_memory import plan_against_peak
from gpu_rounding import against_fp32
from speed import on_gpu

from recipes.planning.machine import inspect_machine
from recipes.planning.precision import AMPERE
from recipes.system.cpu import usable_cores

FILES = {"sft": "alpaca_en_demo.json", "dpo": "dpo_en_demo.json"}
_CORES_A_TEST = 1.5


def has_bf16() -> bool:
    return all(gpu.capability >= AMPERE for gpu in inspect_machine().gpus[:1])


def check_correctness(bench: Bench, files: dict[str, Path]) -> None:
    """Nothing here is timed, so the three run side by side. The first two write files of their own as they go."""
    tests = [sys.executable, "-m", "pytest", HERE.parent / "tests", "-m", "gpu", "-v", "--tb=short"]
    if importlib.util.find_spec("xdist"):
        tests.append(f"--numprocesses={int(usable_cores() / _CORES_A_TEST)}")
    commands = {"doctor": [sys.executable, "-m", "recipes.doctor", "train=true"], "pytest": tests}
    with ThreadPoolExecutor(len(commands)) as pool:
        outcomes = {name: pool.submit(_outcome_of, bench, name, command) for name, command in commands.items()}
        if has_bf16():
            against_fp32(bench, files["sft"])
        else:
            bench.write("\nThe rounding is not checked, since this GPU has no bf16.")
        bench.table("Check", "Result")
        for name, outcome in outcomes.items():
            bench.row(name, outcome.result())
    if (of_doctor := bench.options.to / "doctor.txt").exists():
        bench.write(f"\n```\n{of_doctor.read_text(encoding='utf-8')}```")


def _outcome_of(bench: Bench, name: str, command: list[object]) -> str:
    output = bench.options.to.resolve() / f"{name}.txt"
    output.unlink(missing_ok=True)
    try:
        done = bench.run(command, output=output)
    except NoResult as reason:
        bench.has_failure = True
        return f"**failed**, see {output.name}: {reason}"
    counts = done.printed.splitlines()[-1].strip("= ") if name == "pytest" else "no check or trial failed"
    return f"{counts}; {done.seconds:.0f} s"


def check_memory(bench: Bench, files: dict[str, Path]) -> None:
    plan_against_peak(bench)
    on_gpu(bench, ["capped"], files)


# Each with its seconds. All are under nine minutes, and together they make 22.
PARTS = {
    "correctness": (240, check_correctness),
    "speed": (520, lambda bench, files: on_gpu(bench, ["sft", "dpo"], files)),
    "small": (200, lambda bench, files: on_gpu(bench, ["small-model", "small-steps"], files)),
    "memory": (200, check_memory),
    "generation": (160, lambda bench, files: generation(bench, files["sft"])),
}


def described_machine(*, is_rehearsal: bool) -> str:
    machine = inspect_machine()
    device = f"{machine.gpus[0].name}, driver {machine.driver}" if machine.gpus else "No GPU"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "trl"))
    warning = " **A rehearsal with tiny models: its figures mean nothing.**" if is_rehearsal else ""
    return f"{device}; {usable_cores()} CPU cores; Python {platform.python_version()}, {versions}.{warning}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--to", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each part's limit")
    add_gpu_options(parser)
    options = parser.parse_intermixed_args()
    files = {recipe: options.data.resolve() / name for recipe, name in FILES.items()}
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"{min(unknown)} is not a part. They are {', '.join(PARTS)}")
    if missing := [file for file in files.values() if not file.is_file()]:
        parser.error(f"{missing[0]} does not exist")
    if not (options.rehearse or inspect_machine().gpus):
        parser.error(f"{inspect_machine().why_no_gpu}. --rehearse runs every part on the CPU, at a tiny size")
    if not has_bf16() and options.parts != ["correctness"]:
        parser.error("this GPU has no bf16, in which all is timed. Name only the part `correctness`")
    if options.to.is_file():
        parser.error(f"--to names a folder, and {options.to} is a file")
    options.to.mkdir(parents=True, exist_ok=True)

    exit_code = 0
    for name in options.parts or PARTS:
        (seconds, run_part), began = PARTS[name], time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(options, Path(scratch), options.to / f"{name}.md", seconds * options.patience)
            bench.write(f"### {name.capitalize()}\n\n{described_machine(is_rehearsal=options.rehearse)}")
            try:
                run_part(bench, files)
            except Exception as error:  # a fault of these scripts must not cost the parts that follow
                bench.has_failure = True
                bench.write(f"\n**This part broke off:** {error!r}")
            bench.write(f"\nThis part took {time.monotonic() - began:.0f} s.\n")
        exit_code |= bench.exit_code
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
