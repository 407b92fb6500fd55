"""Check this machine: versions, GPUs, bitsandbytes, whether ranks can talk, disk space and the hub.

Usage: python -m recipes.doctor [train=true] [devices=...] [output_dir=DIR] [json=true]

train=true also trains tiny models on this machine's devices, with no network: by each method, on images, in each
precision, in NF4, with each part of the fast path and in each layout. Each result is compared with that of one plain
fp32 rank. It tries predict too, and vLLM where that is installed.

output_dir= names the disk whose room is checked. Exits with 1 if a check or a trial fails. A warning is
something that limits runs without stopping them.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from recipes.cli.tool import run_tool
from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.doctor.checks import Finding, check_machine, usable_devices
from recipes.doctor.verdicts import Verdict, try_training
from recipes.planning.machine import inspect_machine
from recipes.terminal.console import console, plain, say
from recipes.terminal.progress import busy

_COLOURS = {"ok": "green", "passed": "green", "warning": "yellow", "skipped": "dim", "failed": "bold red"}
_STATUS_WIDTH = 8
_NAME_WIDTH = 28


def doctor(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Run the checks, and the trials if `train=true`. Print each result, and return the object for `json=true`."""
    config = compose(DEFAULT_RECIPE, overrides)
    machine = inspect_machine()
    placement = usable_devices(config, machine)

    findings: list[Finding] = []
    with busy("checking"):
        for finding in check_machine(config, machine, placement):
            findings.append(finding)
            detail = finding.detail
            if finding.fix:
                detail += f"\nFix: {finding.fix}"
            _print_result(finding.status, finding.name, detail)
    checks_passed = all(finding.status != "failed" for finding in findings)
    checks = [dataclasses.asdict(finding) for finding in findings]
    if options["train"] != "true":
        return {"ok": checks_passed, "checks": checks}

    say(f"\nTraining tiny models on {placement.label}:")
    verdicts: list[Verdict] = []
    with busy("training"):
        for verdict in try_training(config, machine, placement):
            verdicts.append(verdict)
            _print_result(verdict.status, verdict.name, verdict.detail)
    trials_passed = all(verdict.status != "failed" for verdict in verdicts)
    trials = [dataclasses.asdict(verdict) for verdict in verdicts]
    return {"ok": checks_passed and trials_passed, "checks": checks, "trials": trials}


def _print_result(status: str, name: str, detail: str) -> None:
    """Print the result of a check or a trial in three columns, with the status in its colour."""
    indent = " " * (_STATUS_WIDTH + _NAME_WIDTH)
    detail = detail.replace("\n", "\n" + indent)

    line = plain("")  # a line that began with the status would take its colour throughout
    line += plain(f"{status:{_STATUS_WIDTH}}", _COLOURS[status])
    line += plain(f"{name:{_NAME_WIDTH}}{detail}")
    console.print(line, soft_wrap=True)


if __name__ == "__main__":
    sys.exit(run_tool(doctor, __doc__, {"train": ("false", "true")}, sys.argv[1:]))
