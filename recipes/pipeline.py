"""A run from start to end, the same for every recipe.

check -> plan -> prepare the data -> claim the folder -> start the ranks      once, before CUDA is touched
build the trainer -> train -> save                                           in every rank
write the summary                                                            rank 0
"""

from __future__ import annotations

import dataclasses
import os
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from recipes.core import folder
from recipes.core.base_model import check_model_name, resolve_model
from recipes.core.config import Config
from recipes.core.earlier_run import Start, find_start
from recipes.core.errors import Problems, RunError, TunewrightError, UserError, first_line
from recipes.core.hub import fetch_weights, limit_hub_traffic
from recipes.core.identity import RUNS, describe, folder_name
from recipes.core.launcher import Launcher, find_launcher, from_all_ranks, joined
from recipes.core.plugin import Plugin
from recipes.core.plugin_set import load_plugins
from recipes.core.run import Plan, Recipe, Run, Summary
from recipes.core.secrets import hide_in_text
from recipes.core.spawn import device_environment, rank_log, spawn_ranks
from recipes.core.sweep import SweepJob
from recipes.core.terminal import STDERR, STDOUT, busy, diverted, say
from recipes.core.trl_settings import check_trl_settings
from recipes.data.prepare import check_data, prepare_data
from recipes.planning.machine import inspect_machine
from recipes.planning.plan import make_plan
from recipes.results.closing import show_closing
from recipes.results.opening import show_opening
from recipes.results.summary import summarise, summarise_stop


def execute(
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
    """
    limit_hub_traffic()
    launcher = find_launcher()
    leads = launcher is None or launcher.rank == 0
    start, all_plugins, plan = _check(recipe, config, plugins, launcher, has_table=table is not None)
    trains_here = launcher is not None or not (keep_process_clean or job or plan.placement.world_size > 1)
    if trains_here:
        os.environ.update(device_environment(plan.placement))

    with tempfile.NamedTemporaryFile(prefix="tunewright-") as early_log:
        with busy("preparing the data", shown=leads), diverted(Path(early_log.name), STDERR):
            run, record = _prepare(recipe, start, all_plugins, plan, table, job)
        noise = early_log.read()

    with joined(run.config, plan.placement), _claimed(run, record, leads) as claim:
        run = dataclasses.replace(run, folder=claim.folder)
        if leads and claim.finished:
            say(f"This run has finished already, in {run.folder}. Add fresh=true to train it again.")
        elif leads:
            (run.folder / folder.LOGS / "prepare.log").write_text(hide_in_text(noise.decode(errors="replace")), "utf-8")
            show_opening(run)
        if not claim.finished:
            with _recording_a_stop(run, leads):
                fetch_weights(run.model.name, run.model.revision)
                if trains_here:
                    _train_rank(run)
                else:
                    spawn_ranks(_train_rank, run)
        summary = from_all_ranks(folder.read_summary(run.folder) if leads else None)[0]
    assert summary is not None
    if leads:
        show_closing(summary, run.folder, suggests=job is None)
    return summary


def _check(
    recipe: Recipe, config: Config, instances: Sequence[Plugin], launcher: Launcher | None, *, has_table: bool
) -> tuple[Start, dict[str, Plugin], Plan]:
    """Everything that can be known at once, without torch or the network. All problems are raised together."""
    problems = Problems()
    start, plugins = Start(config, config.model), {}
    with problems.collecting():
        start = find_start(config)
        check_model_name(start.base.name)
    with problems.collecting():
        check_data(start.config, has_table=has_table)
    with problems.collecting():
        plugins = load_plugins(start.config, instances)
    with problems.collecting():
        plan = make_plan(start.config, inspect_machine(), launcher)
    for check in (recipe.check, *(plugin.check for plugin in plugins.values())):
        with problems.collecting():
            found = check(start.config) or ()
            problems.add([found] if isinstance(found, str) else found)
    problems.raise_if_any()
    return start, plugins, plan


def _prepare(
    recipe: Recipe, start: Start, plugins: Mapping[str, Plugin], plan: Plan, table: Any, job: SweepJob | None
) -> tuple[Run, dict[str, Any]]:
    """The run, and its record for config.yaml. No weights are downloaded yet."""
    config, problems = start.config, Problems()
    with problems.collecting():
        check_trl_settings(recipe.config_class, config)
    with problems.collecting():
        model = resolve_model(start.base, start.adapter)
        data = prepare_data(config, model, plugins, pairs=recipe.takes_pairs, table=table)
        if data.held_out is None and config.trainer_settings.get("eval_strategy", "no") != "no":
            raise UserError("train.eval_strategy needs held-out rows. Set dataset.eval_fraction or dataset.eval_path.")
    problems.raise_if_any()

    record = describe(config, plan, model, data, plugins)
    fingerprint = record["run"]["fingerprint"]
    default = RUNS / folder_name(recipe.name, _short_name(model.name), data.name, digest=fingerprint)
    wanted = job.folder(fingerprint) if job else Path(config.output_dir or default)
    return Run(recipe, config, plan, model, data, plugins, wanted), record


def _short_name(model: str) -> str:
    path = Path(model)
    return path.parent.name if path.name == folder.MODEL else path.name


@contextmanager
def _claimed(run: Run, record: dict[str, Any], leads: bool) -> Iterator[folder.Claim]:
    """Rank 0 claims the folder, and the other ranks that exist already hear how that went."""
    if len(set(from_all_ranks(record["run"]["fingerprint"]))) > 1:
        raise UserError("the ranks differ in their data, model or settings. Give each the same command and files.")
    with ExitStack() as stack:
        answer: folder.Claim | UserError | None = None
        try:
            if leads:
                answer = stack.enter_context(folder.claim(run.folder, record, fresh=run.config.fresh))
        except UserError as error:
            answer = error
        answer = from_all_ranks(answer)[0]
        if isinstance(answer, UserError):
            raise answer
        assert answer is not None
        yield answer


@contextmanager
def _recording_a_stop(run: Run, leads: bool) -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if leads and folder.read_summary(run.folder) is None:
            failed = isinstance(error, Exception)
            summary = summarise_stop(run, "failed" if failed else "interrupted", str(error) if failed else None)
            folder.write_summary(run.folder, summary)
        raise


def _train_rank(run: Run) -> None:
    """Only rank 0's own words reach the terminal. Libraries' and the other ranks' go to logs/."""
    rank = launcher.rank if (launcher := find_launcher()) else 0
    log = rank_log(run.folder, rank)
    log.parent.mkdir(parents=True, exist_ok=True)
    with diverted(log, STDERR) if rank == 0 else diverted(log, STDOUT, STDERR):
        try:
            from recipes.training.fit import fit

            outcome = fit(run)
            if rank == 0:
                folder.write_summary(run.folder, summarise(run, outcome))
        except TunewrightError:
            raise
        except Exception as error:
            with log.open("a", encoding="utf-8") as file:
                file.write(hide_in_text(traceback.format_exc()))
            raise RunError(
                f"rank {rank} failed with {type(error).__name__}: {first_line(error)}\nThe traceback is in {log}"
            ) from error
