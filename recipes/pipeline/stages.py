"""Takes a run through its stages, in the command's own process or in one that a launcher has made a rank."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.cli.closing import show_closing
from recipes.cli.opening import show_opening
from recipes.cli.sweep import SweepJob
from recipes.core.config import Config
from recipes.core.errors import RunError
from recipes.core.plugin import Plugin
from recipes.core.run import Plan, Recipe, Run
from recipes.data.cache import holding_entries
from recipes.distributed.group import GroupSettings, blaming_first_error, from_all_ranks, join_group
from recipes.distributed.launcher import Launcher, find_launcher, set_torchrun_environment
from recipes.distributed.node_task import count_ranks_per_node, run_on_this_nodes_ranks
from recipes.distributed.spawn import device_environment, rank_log, spawn_ranks
from recipes.export.card import write_card
from recipes.export.run_push import make_repository, push_model
from recipes.models.hub import fetch_weights, limit_hub_traffic
from recipes.pipeline.checks import check, place_on_node
from recipes.pipeline.ending import Ending, write_report_or_warn
from recipes.pipeline.preparation import naming_download, prepare
from recipes.pipeline.rank import train_rank
from recipes.planning.planner import Planner
from recipes.report.audit import write_audit
from recipes.report.writing import warning_on_failure, write_report
from recipes.run_folder import folder
from recipes.run_folder.checkpoint import tidy_checkpoints
from recipes.run_folder.claim import Claim, IfTaken, claim_folder
from recipes.run_folder.durable import explaining_disk_trouble
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.held_out import write_held_out
from recipes.run_folder.nodes import check_ranks_agree, claimed_together
from recipes.run_folder.prompts import write_prompts
from recipes.run_folder.provenance import relabel, with_provenance
from recipes.run_folder.resume import finished_already
from recipes.run_folder.schema import RunRecord, Summary
from recipes.run_folder.set_aside import with_models_set_aside
from recipes.system.permissions import restoring_umask
from recipes.system.secrets import hide_in_text
from recipes.terminal.console import STDERR, STDOUT, divert_to_log, say, warn
from recipes.terminal.progress import busy


@dataclass(frozen=True)
class _Request:
    """What `run_recipe` was asked to do."""

    recipe: Recipe
    config: Config
    job: SweepJob | None
    table: Any
    plugins: Sequence[Plugin]
    keep_process_clean: bool

    @property
    def has_table(self) -> bool:
        return self.table is not None

    @property
    def is_part_of_a_sweep(self) -> bool:
        """Whether the run is one job of a sweep. Its closing lines then suggest no next commands."""
        return self.job is not None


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
    limit_hub_traffic()
    with restoring_umask(), holding_entries():
        summary = _find_or_carry_out(_Request(recipe, config, job, table, plugins, keep_process_clean))
    if summary.verdict and summary.verdict.failed:
        raise RunError(
            f"the run in {summary.output_dir} ended far worse than it began ({summary.verdict.kind}). "
            "export, serve and model.name= refuse it without force=true."
        )
    return summary


@contextmanager
def training_in_folder(run: Run, record: RunRecord) -> Iterator[Run]:
    """Claim the folder of a prepared run for a block that trains it, and afterwards close the folder.

    An error that ends the block is written down there. This is for a caller that trains several runs at once.
    """
    record = with_provenance(record, run)
    with claim_folder(run.folder, record, "continue", hydra_files=()), Ending().recording(run, writes=True):
        _write_about_the_data(run, library_output="")
        yield run
        summary = folder.read_summary(run.folder)
        assert summary is not None
        _close_folder(run, summary, repository=None)


def train_in_silence(run: Run) -> None:
    """Train a run in new processes whose output goes only to its logs. Any thread may call this."""
    rules = GroupSettings.of(run.config, run.plan.placement)
    work = functools.partial(_train_rank_in_silence, run)
    spawn_ranks(work, rules, run.folder / folder.LOGS, as_group=run.plan.layout.needs_group)


def download_weights(run: Run) -> None:
    """Fetch the weights of the run's model and of its components' models, unless they are cached."""
    with naming_download(run.recipe, run.config):
        fetch_weights(run.model.name, run.model.revision)
        for component in run.components:
            for model in component.models:
                fetch_weights(model.name, model.revision)


@contextmanager
def preparing_quietly(*, shown: bool) -> Iterator[io.StringIO]:
    """Keep from the terminal what libraries print as data is prepared. After the block, the buffer holds that text."""
    library_output = io.StringIO()
    with tempfile.NamedTemporaryFile(prefix="tunewright-") as log:
        with busy("preparing the data", shown=shown), divert_to_log(Path(log.name), STDERR):
            yield library_output
        library_output.write(hide_in_text(log.read().decode(errors="replace")))


def _train_rank_in_silence(run: Run) -> None:
    """Train this rank's part of a run, with rank 0's words in its log too. The other ranks print nothing anyway."""
    with divert_to_log(rank_log(run.folder / folder.LOGS, 0), STDOUT, speaks=False):
        train_rank(run)


def _find_or_carry_out(request: _Request) -> Summary:
    """Return the summary of the finished run that `resume=` names, or else carry the run out."""
    launcher = find_launcher()
    may_have_cuda = "torch" in sys.modules  # a recipe's own file may have started it

    summary = finished_already(request.config)  # this needs neither the run's data nor its base model
    if summary:
        if _speaks(launcher):
            run_folder = Path(str(request.config.output_dir))
            _revisit_finished(run_folder, request.config)
            show_closing(
                request.recipe, request.config.main_figure, summary, run_folder, suggests=not request.is_part_of_a_sweep
            )
        return summary

    if launcher and launcher.is_alone_on_node:
        summary = _on_a_rank_for_each_device(request, launcher)
        if summary:
            return summary
    return _carry_out(request, may_have_cuda=may_have_cuda)


def _on_a_rank_for_each_device(request: _Request, launcher: Launcher) -> Summary | None:
    """Carry out the run in one new process for each of this node's devices, where a launcher started one for each node.

    Returns None, having done nothing, if no node has more than one device to use.
    """
    config = request.config
    placement = place_on_node(request.recipe, config, request.plugins, has_table=request.has_table)
    ranks_per_node = count_ranks_per_node(launcher, GroupSettings.of(config, placement))
    if max(ranks_per_node) == 1:
        return None
    if placement.gpus:  # the ranks see only the GPUs that are used, and so cannot warn of the others
        for warning in placement.warnings:
            warn(warning)
    work = functools.partial(
        run_recipe, request.recipe, config, table=request.table, plugins=request.plugins, keep_process_clean=True
    )
    return run_on_this_nodes_ranks(work, launcher, placement, ranks_per_node)


def _carry_out(request: _Request, *, may_have_cuda: bool) -> Summary:
    """Check and prepare the run, claim its folder, train it unless that folder has it finished, and show the result."""
    launcher = find_launcher()
    start, planner = check(request.recipe, request.config, request.plugins, launcher, has_table=request.has_table)
    plan = planner.outline()
    if launcher:
        set_torchrun_environment(launcher, len(plan.placement.gpus))
        launcher = find_launcher()
    speaks = _speaks(launcher)
    trains_here = _is_a_rank_itself(request, plan, launcher, may_have_cuda=may_have_cuda)
    rules = GroupSettings.of(start.config, plan.placement)
    ending = Ending()

    with ExitStack() as stack:
        rendezvous = None
        if trains_here:
            os.environ.update(device_environment(plan.placement))
            rendezvous = stack.enter_context(join_group(rules, ending.abort))
            stack.enter_context(ending.ending_the_rank(rendezvous, raises=request.keep_process_clean))
        run, record, library_output = _prepare_quietly(request, start, planner, speaks=speaks)

        check_ranks_agree(record)
        if launcher is None or launcher.local_rank == 0:  # no other rank writes config.yaml
            record = with_provenance(record, run)  # after the check, since each node has its own paths and checkout
        claiming = claimed_together(run.folder, record, launcher, _if_taken(request), run.config.hydra_files)
        claim = stack.enter_context(claiming)
        run = _in_its_folder(run, claim, speaks=speaks)
        if claim.finished:
            summary = claim.finished
            if speaks:
                _revisit_finished(run.folder, run.config)
        else:
            stack.enter_context(ending.recording(run, writes=claim.writes))
            if claim.writes:
                _write_about_the_data(run, library_output)
            if rendezvous:
                stack.enter_context(blaming_first_error(rendezvous))
            summary = _train(run, rules, trains_here=trains_here, speaks=speaks, writes=claim.writes)

    if speaks:
        show_closing(
            request.recipe, run.config.main_figure, summary, run.folder, suggests=not request.is_part_of_a_sweep
        )
    return summary


def _train(run: Run, rules: GroupSettings, *, trains_here: bool, speaks: bool, writes: bool) -> Summary:
    """Download the weights, train here or in new processes, close the run's folder, and return the summary."""
    repository = None
    if speaks:
        repository = make_repository(run)
        show_opening(run)
    download_weights(run)

    if trains_here:
        train_rank(run)
    else:
        work = functools.partial(train_rank, run)
        spawn_ranks(work, rules, run.folder / folder.LOGS, as_group=run.plan.layout.needs_group)

    own_summary = folder.read_summary(run.folder) if speaks else None
    summary = from_all_ranks(own_summary)[0]
    assert summary is not None
    if writes:
        _close_folder(run, summary, repository)
    return summary


def _speaks(launcher: Launcher | None) -> bool:
    """Return whether this process is the one that prints to the terminal: rank 0, or the command itself."""
    return launcher is None or launcher.rank == 0


def _is_a_rank_itself(request: _Request, plan: Plan, launcher: Launcher | None, *, may_have_cuda: bool) -> bool:
    """Return whether this process trains, rather than start new processes that do."""
    if launcher and launcher.has_group:
        return True
    if request.keep_process_clean or request.job or plan.layout.needs_group:
        return False
    # Once CUDA has started, this process can no longer be kept from the GPUs that the run leaves out.
    leaves_gpus_out = 0 < len(plan.placement.gpus) < len(plan.machine.gpus)
    return not (may_have_cuda and leaves_gpus_out)


def _prepare_quietly(request: _Request, start: Start, planner: Planner, *, speaks: bool) -> tuple[Run, RunRecord, str]:
    """Return the run, its record, and what the libraries printed meanwhile, which is kept from the terminal."""
    with preparing_quietly(shown=speaks) as library_output:
        run, record = prepare(start, planner, request.table, request.job)
    if request.job:
        record = record.with_run_fields(swept=request.job.settings, ends_a_search=request.job.ends_a_search)
    return run, record, library_output.getvalue()


def _if_taken(request: _Request) -> IfTaken:
    """Return what to do if the run's folder holds a run already.

    A fresh run gets the folder that its command names, since the next command of a script reads that folder.
    """
    config = request.config
    if not config.fresh:
        return "continue"
    is_named = "output_dir" in config.given or (config.output_dir and not config.resume)
    if is_named and not request.job:
        return "set aside"
    return "go beside"


def _in_its_folder(run: Run, claim: Claim, *, speaks: bool) -> Run:
    """Return the run in the folder that it has claimed, reading any model that was there from where that has gone."""
    run = dataclasses.replace(run, folder=claim.folder, folder_is_shared=claim.is_shared)
    if claim.set_aside is None:
        return run
    if speaks:
        say(f"The run that was in {run.folder} is now in {claim.set_aside}.")
    return with_models_set_aside(claim.set_aside, run)


def _write_about_the_data(run: Run, library_output: str) -> None:
    """Write the prompts' digests, the held-out rows, the audit, and what libraries printed as the data was prepared."""
    (run.folder / folder.LOGS / "prepare.log").write_text(library_output, encoding="utf-8")
    with explaining_disk_trouble(run.folder):
        write_prompts(run.folder, run.data.prompts)
        write_held_out(run.folder, run.data)
    with warning_on_failure(run.folder / folder.AUDIT):
        write_audit(run)


def _close_folder(run: Run, summary: Summary, repository: str | None) -> None:
    """Remove spare checkpoints, write the card and the report, and upload the model if that was asked for.

    This comes after the summary is on the disk, so that nothing is removed which a killed run would need.
    """
    tidy_checkpoints(run.folder, summary, keeps_optimizer=run.config.keep_optimizer)
    with warning_on_failure(run.folder / folder.MODEL / folder.CARD):
        write_card(run.folder)
    write_report_or_warn(run)
    if repository and not summary.failure:
        push_model(run, repository)


def _revisit_finished(run_folder: Path, config: Config) -> None:
    """Say that the run has finished already. Put any new tags or notes in its record and its report."""
    say(f"This run has finished already, in {run_folder}. Add fresh=true to train it again.")
    changed = relabel(run_folder, config)
    for name, value in changed.items():
        if not value:
            say(f"Its {name} are removed.")
        elif isinstance(value, list):
            say(f"Its {name} are now: {', '.join(value)}")
        else:
            say(f"Its {name} are now: {value}")

    if changed and (run_folder / folder.REPORT).is_file():
        with warning_on_failure(run_folder / folder.REPORT):
            write_report(run_folder)
