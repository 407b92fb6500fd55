"""How fast is `speed=auto`? On a CPU it is set beside `speed=off`, and on a GPU beside Unsloth and TRL.

    python benchmarks/speed.py sft alpaca_en_demo.json [OVERRIDE ...]
    python benchmarks/speed.py dpo dpo_en_demo.json --unsloth other/bin/python
    python benchmarks/speed.py sft alpaca_en_demo.json --case small-model --case small-steps

Each line is a new process that runs the real command, with cold caches for data and kernels. docs/benchmarks.md has the
method. Exits with 1 if a run fails, a part of the fast path is off, or a target is missed or could not be judged.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import CLOCKED, HERE, Bench, Finished, NoResult, add_gpu_options
from speed_cases import CASES, FP8, OURS, TRL, UNSLOTH, Case, Contender, Target

from recipes.planning.machine import inspect_machine
from recipes.planning.precision import ADA
from recipes.system.cpu import this_cpu

_ON_A_CPU = ["model.name=HuggingFaceTB/SmolLM2-135M", "train.batch_size=8", "train.max_steps=5"]
_ROWS_OF_A_REHEARSAL = 8
_MAX_LENGTH = 2048
_TURN = {OURS: 0, UNSLOTH: 0, FP8: 1, TRL: 2}  # most targets need only the first two


@dataclass(frozen=True)
class Figures:
    speed: float  # real tokens a second
    peak_gib: float
    first_step: float  # seconds from the start of the process

    def named(self, figure: str) -> float:
        return {"speed": self.speed, "peak memory": self.peak_gib, "time to the first step": self.first_step}[figure]


def on_cpu(bench: Bench, recipe: str, file: Path, overrides: Sequence[str]) -> None:
    variants = {"auto": [], "off": ["speed=off"]} | ({"bf16": ["precision=bf16"]} if this_cpu().has_bf16 else {})
    speeds = {}
    _begin_table(bench)
    for name, own in variants.items():
        try:
            done = bench.tunewright(recipe, *CLOCKED, *_ON_A_CPU, f"dataset.path={file.resolve()}", *own, *overrides)
        except NoResult as reason:
            bench.failed(name, reason)
            continue
        steps = map(json.loads, (done.folder / "run" / "metrics.jsonl").read_text().splitlines())
        tokens = max(step.get("num_tokens", 0) for step in steps)
        speeds[name] = _report(bench, name, done, tokens / sum(done.read("clock.json")["epoch_seconds"])).speed
    bench.table("Speed", "Target", "Result", "")
    for name, other, target in (("auto", "off", 2.5), ("bf16", "auto", 1.3)):
        if name in speeds and other in speeds:
            ratio = speeds[name] / speeds[other]
            bench.row(f"{name} against {other}", f"at least {target}x", f"{ratio:.2f}x", bench.judged(ratio >= target))


def on_gpu(bench: Bench, names: Sequence[str], files: Mapping[str, Path], overrides: Sequence[str] = ()) -> None:
    """Time these cases, on the file of each one's recipe. What the targets need of every case comes before the rest."""
    runs = [(CASES[name], contender) for name in names for contender in CASES[name].contenders]
    runs.sort(key=lambda run: _TURN[run[1].who])
    results = defaultdict(list)
    _begin_table(bench)
    for case, contender in runs:
        name = ", ".join(filter(None, [f"{case.title}: {contender.who}", contender.variant]))
        if reason := _why_left_out(bench, contender):
            bench.row(name, f"not run: {reason}")
            continue
        try:
            figures = _time(bench, name, case, contender, files[case.recipe], overrides)
        except NoResult as reason:
            bench.failed(name, reason)
        else:
            results[case.title, contender.who].append(figures)
    bench.table("Case", "Figure", "Target", "Result", "")
    for case in map(CASES.get, names):
        for target in case.targets:
            _judge(bench, case, target, results[case.title, target.who], results[case.title, UNSLOTH])


def _why_left_out(bench: Bench, contender: Contender) -> str | None:
    if contender.who == UNSLOTH and not bench.options.unsloth:
        return "--unsloth names no Python"
    if contender.who == FP8 and any(gpu.capability < ADA for gpu in inspect_machine().gpus[:1]):
        return "this GPU has no FP8"
    return None


def _time(bench: Bench, name: str, case: Case, contender: Contender, file: Path, overrides: Sequence[str]) -> Figures:
    model, rows = bench.model(case.shape), bench.scratch / "rows.jsonl"
    count = _ROWS_OF_A_REHEARSAL if bench.options.rehearse else case.rows
    tokens = _write_rows(file, rows, model, case.recipe, count)
    variables = contender.variables | {"CLOCK_CAP_GIB": str(case.cap_gib)}
    is_ours = contender.who in (OURS, FP8)
    if is_ours:
        run = [f"model.name={model}", f"dataset.path={rows}", "model.chat_template=bare", "precision=bf16"]
        run += [f"quantization={'nf4' if case.is_nf4 else 'none'}", f"train.num_train_epochs={case.epochs}"]
        run += ["force=true"] if bench.options.rehearse else []  # which lets a CPU emulate FP8
        done = bench.tunewright(
            case.recipe, *CLOCKED, *run, *contender.arguments.split(), *overrides, variables=variables
        )
    else:
        python = bench.options.unsloth if contender.who == UNSLOTH else [sys.executable]
        flags = [f"--epochs={case.epochs}", *contender.arguments.split()]
        flags += ["--nf4"] if case.is_nf4 else []
        flags += ["--unsloth"] if contender.who == UNSLOTH else []
        done = bench.run([*python, HERE / "peer.py", case.recipe, model, rows, *flags], variables)
    first, *later = done.read("clock.json")["epoch_seconds"]
    # A first epoch pays for compiling. But ours scores DPO's reference only then, and a peer does so in every epoch.
    seconds = first if is_ours and case.recipe == "dpo" else statistics.fmean(later)
    return _report(bench, name, done, tokens / seconds)


def _begin_table(bench: Bench) -> None:
    bench.table("Run", "Tokens/s", "Peak, GiB", "Planned", "First step, s", "Total, s", "")


def _report(bench: Bench, name: str, done: Finished, speed: float) -> Figures:
    """Write a run's line. A run of ours that lacks a part of the fast path, or ran out of memory, says so there."""
    clock = done.read("clock.json")
    figures = Figures(speed, clock["peak_gib"], clock["first_step_at"] - done.began)
    planned = done.read("run/summary.json")["predicted_peak_memory_gib"] if (done.folder / "run").exists() else None
    lines = done.printed.splitlines() if (done.folder / "run").exists() else []
    troubles = [line.strip() for line in lines if line.startswith("  without") or "ran out of memory" in line]
    bench.has_failure |= any(line.startswith("without") for line in troubles)
    sizes = f"{figures.peak_gib:.1f}", f"{planned:.1f}" if planned else ""
    bench.row(name, f"{speed:,.0f}", *sizes, f"{figures.first_step:.0f}", f"{done.seconds:.0f}", " ".join(troubles))
    return figures


def _judge(bench: Bench, case: Case, target: Target, ours: list[Figures], of_unsloth: list[Figures]) -> None:
    unit = " tokens/s" if target.is_absolute else "x Unsloth's"
    bound = f"at least {target.at_least:,}" if target.at_least else f"at most {target.at_most:,}"
    described = case.title, f"{target.figure} of {target.who}", bound + unit
    if not ours or not (of_unsloth or target.is_absolute):
        bench.has_miss = True
        bench.row(*described, "not measured", "")
        return
    value = ours[0].named(target.figure)
    if not target.is_absolute:
        value /= max(of_unsloth, key=lambda figures: figures.speed).named(target.figure)
    is_met = value >= target.at_least if target.at_least else value <= target.at_most
    bench.row(*described, f"{value:,.0f}" if target.is_absolute else f"{value:.2f}x", bench.judged(is_met))


def _write_rows(source: Path, target: Path, model: Path, recipe: str, count: int) -> int:
    """Write the first rows as plain text, so that no chat template differs between the contenders.

    Returns their real tokens, with a pair's prompt on both sides.
    """
    from tokenizers import Tokenizer

    tokenizer, rows, tokens = Tokenizer.from_file(str(model / "tokenizer.json")), [], 0
    end = json.loads((model / "tokenizer_config.json").read_bytes())["eos_token"]
    for row in json.loads(source.read_bytes())[:count]:
        if recipe == "sft":
            rows.append({"text": "\n".join(row[key] for key in ("instruction", "input", "output")) + end})
            tokens += min(_MAX_LENGTH, len(tokenizer.encode(rows[-1]["text"])))
            continue
        pair = {"prompt": "".join(f"{turn['value']}\n" for turn in row["conversations"])}
        pair |= {side: row[side]["value"] for side in ("chosen", "rejected")}
        prompt, *sides = (len(tokenizer.encode(text)) for text in pair.values())
        if prompt + max(sides) + 2 <= _MAX_LENGTH:
            rows.append(pair)
            tokens += sum(prompt + side + 1 for side in sides)
    target.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=["sft", "dpo"])
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*", help="for Tunewright's runs")
    parser.add_argument("--case", action="append", choices=CASES, help="on a GPU; by default all of the recipe's")
    add_gpu_options(parser)
    options = parser.parse_intermixed_args()
    of_recipe = [name for name, case in CASES.items() if case.recipe == options.recipe]
    if not set(options.case or ()) <= set(of_recipe):
        parser.error(f"the cases of {options.recipe} are {', '.join(of_recipe)}")
    takes_gpu_cases = options.rehearse or inspect_machine().gpus
    if not takes_gpu_cases and (options.unsloth or options.case):
        parser.error("--unsloth and --case need a GPU, and none was found. --rehearse runs them at a tiny size")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        if takes_gpu_cases:
            on_gpu(bench, options.case or of_recipe, {options.recipe: options.file}, options.overrides)
        else:
            on_cpu(bench, options.recipe, options.file, options.overrides)
    return bench.exit_code


if __name__ == "__main__":
    sys.exit(main())
