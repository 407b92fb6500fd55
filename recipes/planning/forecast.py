"""Whether a run fits: on its devices, in the host's memory and on the disk."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.core.commands.terminal import command_line
from recipes.core.config import Config
from recipes.core.errors import UserError, first_line
from recipes.core.models.base_model import model_config
from recipes.core.ranks.group import from_all_ranks
from recipes.core.run import GIB, BaseModel, Choice, Memory, PassLimit, Plan, PreparedData
from recipes.core.steps.recomputing import free_host_bytes
from recipes.planning.fitting import Fit, Fitter
from recipes.planning.hardware import described_machine
from recipes.planning.memory import MemoryModel, Pass
from recipes.planning.plan import make_plan, suited_to
from recipes.planning.suggestions import Suggestion, suggest
from recipes.planning.workload import Workload, real_workload

_CAUTIOUS_PASS = 2048  # tokens, where nothing is known
_STEPS_BY_THE_CLOCK = 100  # between two checkpoints, as a guess
_HOST_PER_RANK = 1.5 * GIB  # Python, its imports and CUDA's own


class CannotEstimate(Exception):
    pass


@dataclass(frozen=True)
class Forecast:
    fit: Fit
    parameters: int
    worst_pass: Pass
    host_bytes: float  # on this node
    disk_bytes: float
    shortages: tuple[str, ...]
    suggestions: tuple[Suggestion, ...]


def forecast(
    config: Config, plan: Plan, shape: Any, workload: Workload, folder: Path, *, capacity: float, **options: bool
) -> Forecast:
    """`shape` is the model's config, and `options` are the `Fitter`'s."""
    try:
        model = MemoryModel(shape, trust_remote_code=config.model.trust_remote_code, adds_tokens=workload.adds_tokens)
        fitter = Fitter(model, **options)
        fit = fitter.fit(config, plan, workload, capacity)
    except UserError:
        raise
    except Exception as error:  # a model's own code runs here, and may need values or kernels
        raise CannotEstimate(f"its layers do not run without weights: {first_line(error)}") from error

    def changed(other: Config, rows: Workload) -> Fit:
        machine = plan.machine if config.hardware == "auto" else described_machine(other)
        tried = suited_to(shape.get_text_config().model_type, other, make_plan(other, machine))
        tried_fit = fitter.fit(other, tried, rows, device_capacity(tried))
        if config.hardware == "auto" and _host_bytes(tried_fit) > free_host_bytes():
            raise UserError("the host is too small for it")
        return tried_fit

    host, disk = _host_bytes(fit), _disk_bytes(config, fit, workload)
    return Forecast(
        fit=fit,
        parameters=fitter.model.parameters,
        worst_pass=fitter.model.worst_pass(config, fit.plan, workload),
        host_bytes=host,
        disk_bytes=disk,
        shortages=tuple(_shortages(config, fit, host, disk, folder)),
        suggestions=() if fit.fits else tuple(suggest(config, fit, workload, changed)),
    )


def fit_run(
    config: Config, plan: Plan, model: BaseModel, data: PreparedData, folder: Path, *, may_shard: bool, refuses: bool
) -> Plan:
    """The plan of a run that is about to start. Ranks from a launcher all come to the same one."""
    workload, capacity = real_workload(config, model, data), min(from_all_ranks(device_capacity(plan)))
    try:
        shape = model_config(model, config.model.trust_remote_code)
        seen = forecast(
            config, plan, shape, workload, folder, capacity=capacity, continues=bool(model.adapter), may_shard=may_shard
        )
    except CannotEstimate as reason:
        limit = PassLimit(plan.pass_limit.tokens and min(plan.pass_limit.tokens, _CAUTIOUS_PASS), plan.pass_limit.rows)
        return dataclasses.replace(
            plan, pass_limit=limit, memory=Choice(None, str(reason)), heaviest_rows=workload.rows
        )
    if seen.shortages and refuses:
        fixes = [f"  {one.overrides}  ({one.price})" for one in seen.suggestions]
        anyway = f"`{command_line('plan')}` with the same overrides has the breakdown, and force=true tries anyway."
        raise UserError("\n".join([*seen.shortages, *["Each of these would fit:"] * bool(fixes), *fixes, anyway]))
    memory = Choice[Memory | None](seen.fit.memory, f"of {capacity / GIB:.1f} free")
    return dataclasses.replace(seen.fit.plan, memory=memory, heaviest_rows=workload.rows)


def device_capacity(plan: Plan) -> float:
    """What the smallest device has free. A GPU that shares the host's memory reports none of its own."""
    gpus = [gpu for gpu in plan.machine.gpus if gpu.uuid in plan.placement.gpus and gpu.total_bytes]
    return min((gpu.total_bytes - gpu.used_bytes for gpu in gpus), default=free_host_bytes() / plan.local_ranks)


def _host_bytes(fit: Fit) -> float:
    plan, memory = fit.plan, fit.memory
    each = _HOST_PER_RANK + memory.on_host if plan.placement.kind == "cuda" else memory.total
    gathered = memory.checkpoint * (plan.parallel.value == "fsdp")  # by the rank that writes it
    return plan.local_ranks * each + gathered


def _disk_bytes(config: Config, fit: Fit, workload: Workload) -> float:
    """A new checkpoint is written before an old one goes, and the model at the end is smaller than either."""
    settings, steps = config.trainer_settings, workload.steps or 10**9
    every = settings["save_steps"] if settings["save_steps"] >= 1 else settings["save_steps"] * steps
    saves = {"no": 0, "steps": -(-steps // (every or _STEPS_BY_THE_CLOCK))}.get(
        settings["save_strategy"], config.train.num_train_epochs
    )
    kept = min(saves, settings["save_total_limit"] or saves)
    return fit.memory.checkpoint * (kept + (1 if saves > kept else 1 / 3))


def _shortages(config: Config, fit: Fit, host: float, disk: float, folder: Path) -> Iterator[str]:
    if not fit.fits:
        needs = f"{fit.memory.total / GIB:.1f} GiB on each device under parallel={fit.plan.parallel.value}"
        yield f"this run does not fit: it needs about {needs}, and {fit.capacity / GIB:.1f} are free."
    if config.hardware != "auto":
        return
    if fit.fits and host > (free := free_host_bytes()):
        yield (
            f"this run needs about {host / GIB:.1f} GiB of host memory, for its ranks, what they offload and what they "
            f"save, and {free / GIB:.1f} are free. Ask for more, or train an adapter."
        )
    own = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) if folder.is_dir() else 0
    if disk > (free := own + shutil.disk_usage(next(filter(Path.exists, folder.absolute().parents))).free):
        yield (
            f"this run's checkpoints and model need about {disk / GIB:.1f} GiB in {folder}, and {free / GIB:.1f} "
            "are free. Name another output_dir=, or keep fewer with train.save_total_limit=1."
        )
