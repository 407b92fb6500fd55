"""Check this machine: versions, GPUs, bitsandbytes, whether ranks can talk, disk space and the hub.

Usage: python -m recipes.doctor [train=true] [devices=...] [output_dir=DIR] [json=true]

train=true also trains tiny models on this machine's devices, with no network: by each method, on images, in each
precision, in NF4, with each part of the fast path and in each layout. Each result is held against that of one plain
fp32 rank. It tries predict too.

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
from recipes.doctor.checks import check_machine, usable_devices
from recipes.doctor.verdicts import try_training
from recipes.planning.machine import inspect_machine
from recipes.terminal.console import console, plain, say
from recipes.terminal.progress import busy

_COLOURS = {"ok": "green", "passed": "green", "warning": "yellow", "skipped": "dim", "failed": "bold red"}
_STATUS_WIDTH, _NAME_WIDTH = 8, 28


def doctor(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    config, machine = compose(DEFAULT_RECIPE, overrides), inspect_machine()
    placement, report = usable_devices(config, machine), dict[str, list[dict[str, Any]]](checks=[])
    with busy("checking"):
        for finding in check_machine(config, machine, placement):
            report["checks"].append(dataclasses.asdict(finding))
            _show(finding.status, finding.name, finding.detail + (f"\nFix: {finding.fix}" if finding.fix else ""))
    if options["train"] == "true":
        say(f"\nTraining tiny models on {placement.label}:")
        report["trials"] = []
        with busy("training"):
            for verdict in try_training(config, machine, placement):
                report["trials"].append(dataclasses.asdict(verdict))
                _show(verdict.status, verdict.name, verdict.detail)
    return {"ok": all(row["status"] != "failed" for rows in report.values() for row in rows), **report}


def _show(status: str, name: str, words: str) -> None:
    words = words.replace("\n", "\n" + " " * (_STATUS_WIDTH + _NAME_WIDTH))
    marked = plain(f"{status:{_STATUS_WIDTH}}", _COLOURS[status])
    console.print(plain("") + marked + plain(f"{name:{_NAME_WIDTH}}{words}"), soft_wrap=True)


if __name__ == "__main__":
    sys.exit(run_tool(doctor, __doc__, {"train": ("false", "true")}, sys.argv[1:]))
