"""A run from start to end, the same for every recipe.

check -> plan -> prepare the data -> claim the folder -> start the ranks      once, before CUDA is touched
build the trainer -> train -> save                                           in every rank
write the summary and the report                                             rank 0

Under a launcher the ranks exist already. They join each other after the plan, and one on each node prepares the data.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from recipes import preflight
from recipes.cli.closing import show_closing
from recipes.cli.opening import show_opening
from recipes.cli.recipe_command import run_command
from recipes.cli.sweep import SweepJob
from recipes.config.recipes import find_recipe
from recipes.core.config import Config
from recipes.core.errors import USER_CODE_FAILURES, Interrupted, RunError, TunewrightError, described
from recipes.core.plugin import Plugin
from recipes.core.run import Recipe, Run
from recipes.data.cache import holding_entries
from recipes.distributed.group import GroupRules, blaming_first_error, from_all_ranks, joined
from recipes.distributed.launcher import find_launcher, take_over
from recipes.distributed.node_task import on_this_nodes_ranks, ranks_of_nodes
from recipes.distributed.rendezvous import Rendezvous
from recipes.distributed.signals import ignoring_sigterm_when
from recipes.distributed.spawn import device_environment, rank_log, spawn_ranks
from recipes.export.card import write_card
from recipes.export.run_push import make_repository, push_model
from recipes.models.hub import fetch_weights, limit_hub_traffic
from recipes.report.audit import write_audit
from recipes.report.sweep import close_sweep
from recipes.report.writing import only_warning, write_report
from recipes.run_folder import folder
from recipes.run_folder.checkpoint import tidy_checkpoints
from recipes.run_folder.claim import Claim, IfTaken
from recipes.run_folder.durable import explaining_disk_trouble
from recipes.run_folder.held_out import write_held_out
from recipes.run_folder.nodes import check_ranks_agree, claimed_together
from recipes.run_folder.prompts import write_prompts
from recipes.run_folder.resume import finished_already
from recipes.run_folder.schema import Summary
from recipes.run_folder.set_aside import with_models_set_aside
from recipes.run_folder.summary import write_finished_summary, write_stopped_summary
from recipes.system.permissions import restoring_umask
from recipes.system.secrets import hide_in_text
from recipes.terminal.console import STDERR, STDOUT, diverted, exit_now, say, show_error, warn
from recipes.terminal.progress import busy

# Long enough for every rank's watchdog to read the error, and for rank 0 to write it down.
_LINGER_SECONDS = 2


def run_as_command(named: str | Recipe) -> NoReturn:
    try:
        recipe = find_recipe(named, Path(sys.argv[0]))
    except TunewrightError as error:
        show_error(error)
        sys.exit(error.exit_code)
    sys.exit(run_command(recipe, functools.partial(run_recipe, recipe), close_sweep, sys.argv[1:]))


def execute(
    recipe: Recipe,
    config: Config,
    *,
    table: Any = None,
    plugins: Sequence[Plugin] = (),
    keep_process_clean: bool = False,
) -> dict[str, Any]:
    """Call `run_recipe`, and return the run's summary.json as a plain dictionary."""
    return run_recipe(recipe, config, table=table, plugins=plugins, keep_process_clean=keep_process_clean).stored


def run_recipe(
    recipe: Recipe,
    config: Config,
    *,
    job: SweepJob | None = None,
    table: Any = None,
    plugins: Sequence[Plugin] = (),
    keep_process_clean: bool = False,
) -> Summary:
    """Carry out a run, or find it finished, and return its summary.

    A single rank trains in this process, which saves importing everything twice, unless the process must stay
    free of CUDA and of accelerate's state, as a sweep's and a notebook's must.
    Raises `RunError` for a run that ended far worse than it began, though its folder is whole.
    """
    with restoring_umask(), holding_entries():
        summary = _carry_out(recipe, config, job, table, plugins, keep_process_clean=keep_process_clean)
    if summary.verdict and summary.verdict.failed:
        raise RunError(
            f"the run in {summary.output_dir} ended far worse than it began ({summary.verdict.kind}). "
            "export, serve and model.name= refuse it without force=true."
        )
    return summary


def _carry_out(
    recipe: Recipe,
    config: Config,
    job: SweepJob | None,
    table: Any,
    plugins: Sequence[Plugin],
    *,
    keep_process_clean: bool,
) -> Summary:
    limit_hub_traffic()
    launcher, may_have_cuda = find_launcher(), "torch" in sys.modules  # as a recipe's own file may have started it
    if summary := finished_already(config):  # which needs neither its data nor its base model
        if launcher is None or launcher.rank == 0:
            _show_finished(Path(str(config.output_dir)))
            show_closing(recipe, summary, Path(str(config.output_dir)), suggests=job is None)
        return summary
    if launcher and launcher.is_alone_on_node:
        placement = preflight.place_on_node(recipe, config, plugins, has_table=table is not None)
        if max(counts := ranks_of_nodes(launcher, GroupRules.of(config, placement))) > 1:
            for warning in placement.warnings if placement.gpus else ():  # its ranks see only the GPUs that are used
                warn(warning)
            work = functools.partial(run_recipe, recipe, config, table=table, plugins=plugins, keep_process_clean=True)
            return on_this_nodes_ranks(work, launcher, placement, counts)
    start, planner = preflight.check(recipe, config, plugins, launcher, has_table=table is not None)
    plan = planner.outline()
    if launcher:
        take_over(launcher, len(plan.placement.gpus))
        launcher = find_launcher()
    speaks = launcher is None or launcher.rank == 0
    needs_process = may_have_cuda and 0 < len(plan.placement.gpus) < len(plan.machine.gpus)
    needs_process = bool(needs_process or keep_process_clean or job or plan.needs_group)
    trains_here = bool(launcher and launcher.has_group) or not needs_process
    rules, ending = GroupRules.of(start.config, plan.placement), _Ending()

    with ExitStack() as stack:
        rendezvous = None
        if trains_here:
            os.environ.update(device_environment(plan.placement))
            rendezvous = stack.enter_context(joined(rules, ending.abort))
            stack.enter_context(ending.ending_the_rank(rendezvous, raises=keep_process_clean))
        with tempfile.NamedTemporaryFile(prefix="tunewright-") as early_log:
            with busy("preparing the data", shown=speaks), diverted(Path(early_log.name), STDERR):
                run, record = preflight.prepare(start, planner, table, job)
            noise = hide_in_text(early_log.read().decode(errors="replace"))

        if job:
            record = record.with_run_fields(swept=job.settings)
        check_ranks_agree(record)
        claim = stack.enter_context(claimed_together(run.folder, record, launcher, _if_taken(config, job)))
        run = _in_its_folder(run, claim, speaks=speaks)
        summary = claim.finished
        if summary is None:
            stack.enter_context(ending.recording(run, writes=claim.writes))
            if claim.writes:
                _write_about_the_data(run, noise)
            if rendezvous:
                stack.enter_context(blaming_first_error(rendezvous))
            repository = None
            if speaks:
                repository = make_repository(run)
                show_opening(run)
            with preflight.naming_download(recipe, config):
                fetch_weights(run.model.name, run.model.revision)
                if run.teacher:
                    fetch_weights(run.teacher.model.name, run.teacher.model.revision)
            if trains_here:
                _train_rank(run)
            else:
                spawn_ranks(
                    functools.partial(_train_rank, run), rules, run.folder / folder.LOGS, as_group=plan.needs_group
                )
            summary = from_all_ranks(folder.summary_of(run.folder) if speaks else None)[0]
            if summary and claim.writes:
                _close_folder(run, summary, repository)
        elif speaks:
            _show_finished(run.folder)
    assert summary is not None
    if speaks:
        show_closing(recipe, summary, run.folder, suggests=job is None)
    return summary


def _if_taken(config: Config, job: SweepJob | None) -> IfTaken:
    """A fresh run gets the folder that its command names, since the next command of a script reads that."""
    if not config.fresh:
        return "continue"
    is_named = "output_dir" in config.given or (config.output_dir and not config.resume)
    if is_named and not job:
        return "set aside"
    return "go beside"


def _in_its_folder(run: Run, claim: Claim, *, speaks: bool) -> Run:
    run = dataclasses.replace(run, folder=claim.folder, folder_is_shared=claim.is_shared)
    if claim.set_aside is None:
        return run
    if speaks:
        say(f"The run that was in {run.folder} is now in {claim.set_aside}.")
    return with_models_set_aside(claim.set_aside, run)


def _write_about_the_data(run: Run, noise: str) -> None:
    """`noise` is what the libraries printed while the data was prepared."""
    (run.folder / folder.LOGS / "prepare.log").write_text(noise, encoding="utf-8")
    with explaining_disk_trouble(run.folder):
        write_prompts(run.folder, run.data.prompts)
        write_held_out(run.folder, run.data)
    with only_warning(run.folder / folder.AUDIT):
        write_audit(run)


def _close_folder(run: Run, summary: Summary, repository: str | None) -> None:
    """Once the summary is on the disk, so that nothing goes which a killed run would need."""
    tidy_checkpoints(run.folder, summary, keeps_optimizer=run.config.keep_optimizer)
    with only_warning(run.folder / folder.MODEL / folder.CARD):
        write_card(run.folder)
    _report(run)
    if repository and not summary.failure:
        push_model(run, repository)


class _Ending:
    """How a run that does not finish is written down and told, be it by the main thread or by the watchdog."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._writes = False
        self._lock = threading.RLock()

    @contextmanager
    def recording(self, run: Run, *, writes: bool) -> Iterator[None]:
        self._run, self._writes = run, writes
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with self._lock:
                self._record(error)
            raise
        finally:
            self._run = None

    @contextmanager
    def ending_the_rank(self, rendezvous: Rendezvous, *, raises: bool) -> Iterator[None]:
        """Tell of the run's first error and end the process, or raise that error if `raises` is set.

        A launcher that has lost a rank sends SIGTERM to the others, which would cut them off as they tell of that
        rank. So they ignore it once the run has failed. The watchdog ends a rank that has not noticed the failure.
        """
        if rendezvous.world_size == 1:
            yield
            return
        with ignoring_sigterm_when(rendezvous.has_failed):
            try:
                with blaming_first_error(rendezvous):
                    yield
            except TunewrightError as error:
                if not raises:
                    self.abort(rendezvous, error)
                raise

    def abort(self, rendezvous: Rendezvous, error: TunewrightError) -> NoReturn:
        self._lock.acquire()  # never released: the other thread waits for this one to end the process
        try:
            self._record(error)
            node = os.environ.get("SLURM_NODEID") or rendezvous.rank - int(os.environ.get("LOCAL_RANK", 0))
            if rendezvous.is_first_to(f"speak/{node}"):
                show_error(error)
            time.sleep(_LINGER_SECONDS if rendezvous.world_size > 1 else 0)
        finally:
            exit_now(error.exit_code)

    def _record(self, error: BaseException) -> None:
        # Any rank writes down a failure, since a launcher may end the one that writes before it has heard of that.
        if (run := self._run) is None or not (self._writes or isinstance(error, RunError)):
            return
        if not (run.folder / folder.SUMMARY).is_file():
            was_interrupted = isinstance(error, KeyboardInterrupt | Interrupted)
            with suppress(OSError):  # the error may be the disk's
                write_stopped_summary(run, None if was_interrupted else str(error))
        if self._writes:
            _report(run)


def _show_finished(run_folder: Path) -> None:
    say(f"This run has finished already, in {run_folder}. Add fresh=true to train it again.")


def _report(run: Run) -> None:
    with only_warning(run.folder / folder.REPORT):
        write_report(run.folder)


def _train_rank(run: Run) -> None:
    """Only rank 0's words reach the terminal: ours, and its plugins'. The rest goes to logs/."""
    launcher = find_launcher()
    rank, local_rank = (launcher.rank, launcher.local_rank) if launcher else (0, 0)
    log = rank_log(run.folder / folder.LOGS, rank)
    # DeepSpeed logs to standard output even when it is merely installed, and prints there when it is in use.
    logging.getLogger("DeepSpeed").addFilter(_to_standard_error)
    streams = [STDERR] if rank == 0 and not run.plan.uses_deepspeed else [STDOUT, STDERR]
    with diverted(log, *streams, speaks=rank == 0):
        try:
            from recipes.evaluate.conclusion import conclude, final_step
            from recipes.training.fit import fit

            with explaining_disk_trouble(run.folder):
                outcome = fit(run, functools.partial(final_step, run))
                if (rank if run.folder_is_shared else local_rank) == 0:
                    write_finished_summary(run, outcome, conclude(run, outcome))
        except TunewrightError:
            raise
        except USER_CODE_FAILURES as error:
            with suppress(OSError), log.open("a", encoding="utf-8") as file:
                file.write(hide_in_text(traceback.format_exc()))
            raise RunError(f"rank {rank} failed with {described(error)}\nThe traceback is in {log}") from error


def _to_standard_error(record: logging.LogRecord) -> bool:
    print(record.getMessage(), file=sys.stderr)
    return False
