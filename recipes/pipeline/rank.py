"""What each rank does: it trains, with its output in the run's logs."""

from __future__ import annotations

import functools
import logging
import sys
import traceback
from contextlib import suppress

from recipes.core.errors import USER_CODE_FAILURES, RunError, TunewrightError, described
from recipes.core.run import Run
from recipes.distributed.launcher import find_launcher
from recipes.distributed.spawn import rank_log
from recipes.run_folder.durable import explaining_disk_trouble
from recipes.run_folder.folder import LOGS
from recipes.run_folder.summary import write_finished_summary
from recipes.system.secrets import hide_in_text
from recipes.terminal.console import STDERR, STDOUT, divert_to_log


def train_rank(run: Run) -> None:
    """Train this rank's part of a run, and turn any unforeseen error into a `RunError` that names the rank's log.

    Only rank 0's words reach the terminal: ours, and its plugins'. The rest goes to logs/.
    """
    launcher = find_launcher()
    rank = launcher.rank if launcher else 0
    local_rank = launcher.local_rank if launcher else 0
    writes = rank == 0 or (local_rank == 0 and not run.folder_is_shared)
    log = rank_log(run.folder / LOGS, rank)

    # DeepSpeed logs to standard output even when it is merely installed, and prints there when it is in use.
    logging.getLogger("DeepSpeed").addFilter(_print_to_standard_error)
    if rank == 0 and not run.plan.layout.uses_deepspeed:
        streams = [STDERR]
    else:
        streams = [STDOUT, STDERR]

    with divert_to_log(log, *streams, speaks=rank == 0):
        try:
            _fit_and_summarise(run, writes=writes)
        except TunewrightError:
            raise
        except USER_CODE_FAILURES as error:
            with suppress(OSError), log.open("a", encoding="utf-8") as file:
                file.write(hide_in_text(traceback.format_exc()))
            raise RunError(f"rank {rank} failed with {described(error)}\nThe traceback is in {log}") from error


def _fit_and_summarise(run: Run, *, writes: bool) -> None:
    """Train and save the model, and have the rank that `writes` add the summary with its verdict."""
    from recipes.evaluate.baselines.after_training import with_task_figure
    from recipes.evaluate.conclusion import conclude, final_step
    from recipes.training.fit import fit

    with explaining_disk_trouble(run.folder):
        outcome = fit(run, functools.partial(final_step, run))
        if writes:
            conclusion = with_task_figure(run, outcome.model_step or outcome.steps, conclude(run, outcome))
            write_finished_summary(run, outcome, conclusion)


def _print_to_standard_error(record: logging.LogRecord) -> bool:
    """Print a log record to standard error, and return False so that the logger's own handlers drop it."""
    print(record.getMessage(), file=sys.stderr)
    return False
