"""The panel before training: what was chosen, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.panel import Panel
from rich.table import Table

from recipes.core.config import BATCH_SIZE, EPOCHS, RATE, Config
from recipes.core.rows import RowKind
from recipes.core.run import GIB, Plan, PreparedData, Run
from recipes.terminal.console import console, plain, warn

Line = tuple[str, str, str]  # a name, a value and the reason for it


def show_opening(run: Run) -> None:
    """Print the run's panel, and then every warning about its devices, its data and its settings."""
    show_panel(f"Tunewright {run.recipe.name.upper()}", _lines(run))
    for warning in (
        *run.plan.placement.warnings,
        *run.data.warnings,
        *run.recipe.warn(run.config),
        *_grouping_warnings(run),
    ):
        warn(warning)


def show_panel(title: str, lines: Iterable[Line]) -> None:
    """Print lines in a box, each with its name in bold and any reason dimmed and in brackets."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value, reason in lines:
        text = plain(value)
        if reason:
            text += plain(f"  ({reason})", "dim")
        table.add_row(name, text)
    console.print(Panel(table, title=title, title_align="left", expand=False))


def data_lines(config: Config, data: PreparedData, kind: RowKind) -> Iterator[Line]:
    """Yield how the data was read, how many rows were kept, dropped and cut, and any notes on them."""
    audit = data.audit
    reading = f"read as {audit.format}"
    loss_on = kind.loss_on(config.dataset, audit.format)
    if loss_on:
        reading += f", loss on {loss_on}"
    yield "data", data.described, reading

    held_out = len(data.held_out or ())
    to_train_on = f"{len(data.train):,}"
    if len(data.train) + held_out != audit.rows_kept:  # rows were packed, split or repeated
        to_train_on += " sequences"
    yield "rows", f"{audit.rows_read:,} read: {to_train_on} to train on, {held_out:,} held out", ""

    for reason, count in audit.dropped.items():
        yield "", f"{count:,} dropped", reason
    if audit.truncated:
        yield "", f"{audit.truncated:,} cut short", f"dataset.max_length is {data.max_length}"
    for note in data.notes:
        yield "", note, ""


def schedule_lines(config: Config, rows: int) -> Iterator[Line]:
    """Yield the batch size, the length and the learning rate, with the reason for each that the user did not set."""
    steps = config.steps(rows)
    epochs = f"{steps / config.steps_per_epoch(rows):.3g}"
    length = "one epoch" if epochs == "1" else f"{epochs} epochs"
    yield "batch size", f"{config.train.batch_size:,} rows", config.reasons.get(BATCH_SIZE, "")
    yield "steps", f"{steps:,}, in {length}", config.reasons.get(EPOCHS, "")
    yield "learning rate", f"{config.learning_rate:g}", config.reasons.get(RATE, "")


def layout_in_words(plan: Plan) -> str:
    """Return the layout with what sets it apart, as in "fsdp, 8 ranks, 2 replicas, offloaded"."""
    parts = [plan.parallel.value]
    if plan.placement.world_size > 1:
        parts.append(f"{plan.placement.world_size} ranks")
    if plan.replicas > 1:
        parts.append(f"{plan.replicas} replicas")
    if plan.context > 1:
        parts.append(f"each row on {plan.context}")
    if plan.offload:
        parts.append("offloaded")
    return ", ".join(parts)


def _lines(run: Run) -> Iterator[Line]:
    """Yield all the lines of a run's panel."""
    yield from _model_lines(run)
    for component in run.components:
        yield component.key, *component.panel_line()
    yield from data_lines(run.config, run.data, run.recipe.rows)
    yield from schedule_lines(run.config, len(run.data.train))
    yield from _plan_lines(run.config, run.plan)
    yield "output", str(run.folder), ""


def _model_lines(run: Run) -> Iterator[Line]:
    """Yield the model, and which of its weights are trained, frozen or quantized."""
    if run.model.adapter:
        yield "model", run.config.model.name, f"continues its adapter on {run.model.name}"
    else:
        yield "model", run.config.model.name, ""

    adapter = run.config.adapter
    if adapter.enabled:
        targets = adapter.target_modules
        if not isinstance(targets, str):
            targets = ", ".join(targets)
        yield "adapter", f"{adapter.name}, r {adapter.r}, alpha {adapter.alpha}, on {targets}", ""
    else:
        yield "adapter", "none", "all weights are trained"

    if run.model.vision == "frozen":
        yield "vision tower", "frozen", "adapter.vision=true trains it"
    elif run.model.vision == "attached":
        yield "vision tower", "trained, with its projector", ""
    if run.plan.quantizer.quantizes:
        yield "quantization", run.plan.quantization.value, run.plan.quantization.reason


def _plan_lines(config: Config, plan: Plan) -> Iterator[Line]:
    """Yield the devices, the layout, the precision, the micro-batch and the expected memory."""
    yield "devices", plan.placement.label, plan.placement.reason
    yield "parallel", layout_in_words(plan), plan.parallel.reason
    yield "precision", plan.precision.value, plan.precision.reason

    limit = plan.micro_batch_limit
    at_most = f"{limit.rows} rows" if limit.rows else f"{limit.tokens:,} tokens"
    why = "the fastest that fits" if config.train.micro_batch_size == "auto" else "as asked"
    yield "micro-batch", f"up to {at_most}", why

    memory = plan.memory.value
    if memory:
        yield "memory", f"about {memory.total / GIB:.1f} GiB a device", plan.memory.reason
    else:
        yield "memory", "cannot estimate", plan.memory.reason


def _grouping_warnings(run: Run) -> Iterator[str]:
    """Yield a warning for each way in which this model's result depends on which rows share a micro-batch."""
    depends = "so the result depends on the number of ranks and on train.micro_batch_size."
    if run.model.has_router and run.config.trainer_settings.get("router_aux_loss_coef") != 0:
        yield f"the router's loss is a mean over a micro-batch, {depends} train.router_aux_loss_coef=0 turns it off."

    length = run.model.rope_changes_after
    if length and min(max(run.data.lengths), run.data.max_length) > length:
        yield f"a row of over {length:,} tokens shifts the positions in its micro-batch, {depends} Set that to 1."

    quantizer = run.plan.quantizer
    if quantizer.batch_dependence:
        yield f"{quantizer.name} {quantizer.batch_dependence}, {depends} quantization=nf4 does not."
