"""The tiles at the top of a run's page, each of which shows one headline figure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from recipes.core.figures import MainFigure
from recipes.report.records import ReportedRun, Series
from recipes.run_folder.schema import Summary, main_figure_of


@dataclass(frozen=True)
class Tile:
    """A figure in large type, with its name above it and a line of detail below."""

    name: str
    value: str
    detail: str = ""
    tone: str = ""  # `better` or `worse`, which colours the detail


def headline_tiles(run: ReportedRun, metrics: Mapping[str, Series]) -> list[Tile]:
    """Return a tile for each headline figure that the run has, in the order in which the page shows them."""
    figure = main_figure_of(run.settings)

    def series(name: str) -> Series:
        return metrics.get(name, Series())

    tiles = [_accuracy_tile(run.summary), _reward_accuracy_tile(run, series("eval_rewards/accuracies"))]
    if not figure.is_relative and series(f"eval_{figure.name}").values:
        tiles.append(_held_out_tile(figure, series(f"eval_{figure.name}"), run.final_score(figure.name)))
    else:
        tiles.append(_held_out_loss_tile(series("eval_loss"), run.final_score("loss")))
    tiles.append(_drift_tile(run.summary))
    if figure.reveals_divergence:  # otherwise the training loss does not tell how good the model is
        tiles.append(_training_loss_tile(run.summary, series("loss")))
    tiles.append(_steps_tile(run, series("loss"), series("num_tokens")))
    tiles.append(_speed_tile(run.summary))
    tiles.append(_memory_tile(run.summary))
    return [tile for tile in tiles if tile]


def _accuracy_tile(summary: Summary | None) -> Tile | None:
    """Return the tile of the held-out replies that are exactly right, or None if replies are not right or wrong."""
    if summary is None or summary.accuracy is None:
        return None
    accuracy = summary.accuracy
    detail = f"from {accuracy.before:.1%}, on {accuracy.rows:,} rows"
    return Tile("Held-out accuracy", f"{accuracy.after:.1%}", detail, _tone(accuracy.after - accuracy.before))


def _reward_accuracy_tile(run: ReportedRun, accuracy: Series) -> Tile | None:
    """Return the tile of the held-out reward accuracy, or None if it was not measured after a training step."""
    if not accuracy.steps or accuracy.steps[-1] <= 0:
        return None

    final = run.final_score("reward_accuracy")
    if final is None:
        final = accuracy.values[-1]
    detail = "of held-out pairs"
    if run.margins_near_zero:
        detail = "no gain: the margins are near zero"
    return Tile("Reward accuracy", f"{final:.1%}", detail)


def _held_out_tile(figure: MainFigure, series: Series, final: float | None) -> Tile:
    """Return the tile of a held-out figure whose change is told as a difference, since it was first measured.

    `final` is the figure of the weights that the run kept. If that is unknown, the last logged value is shown.
    """
    before = series.values[0]
    after = series.values[-1] if final is None else final
    detail = f"{after - before:+.3f} from {before:.3f}"
    return Tile(f"Held-out {figure.name}", f"{after:.3f}", detail, _tone(improvement=figure.sign * (before - after)))


def _held_out_loss_tile(loss: Series, final: float | None) -> Tile | None:
    """Return the tile of the held-out loss, with its change since step 0, or None if the loss was never measured.

    `final` is the loss of the weights that the run kept. If that is unknown, the last logged loss is shown.
    """
    if not loss.steps:
        return None

    before = loss.values[0]
    after = loss.values[-1] if final is None else final
    if loss.steps[-1] == 0:
        return Tile("Held-out loss", f"{after:.4f}", "before training")
    if loss.steps[0] != 0 or before == 0:
        return Tile("Held-out loss", f"{after:.4f}")

    detail = f"{after / before - 1:+.1%} from {before:.4f}"
    if final is None:
        detail += f", at step {loss.steps[-1]:,}"
    return Tile("Held-out loss", f"{after:.4f}", detail, _tone(improvement=before - after))


def _tone(improvement: float) -> str:
    """Return the tone of a tile whose figure improved by this much. A figure that got worse has a negative amount."""
    if improvement == 0:
        return ""
    if improvement > 0:
        return "better"
    return "worse"


def _drift_tile(summary: Summary | None) -> Tile | None:
    """Return the tile of how far the model drifted from its starting weights, or None if that was not measured."""
    if summary is None or summary.drift is None:
        return None
    return Tile("Drift", f"{summary.drift:.3f}", "nats a token, on general prompts")


def _training_loss_tile(summary: Summary | None, loss: Series) -> Tile | None:
    """Return the tile of the training loss: its mean if the summary has one, and otherwise the last logged value."""
    if summary and summary.train_loss is not None:
        detail = "mean"
        if loss.values:
            detail += f"; last {loss.values[-1]:.4f}"
        return Tile("Training loss", f"{summary.train_loss:.4f}", detail)
    if loss.values:
        return Tile("Training loss", f"{loss.values[-1]:.4f}", f"at step {loss.steps[-1]:,}")
    return None


def _steps_tile(run: ReportedRun, loss: Series, token_count: Series) -> Tile:
    """Return the tile of how many steps and tokens the run has trained, and how many steps were planned."""
    last_logged_step = max([0, *loss.steps[-1:], *loss.gaps[-1:]])  # whether or not its loss was finite
    steps = run.summary.steps if run.summary else last_logged_step

    value = f"{steps:,}"
    planned_steps = run.outline.steps
    if planned_steps and planned_steps != steps:
        value += f" of {planned_steps:,}"

    detail = ""
    if token_count.values:
        detail = f"{token_count.values[-1]:,.0f} tokens"
    return Tile("Steps", value, detail)


def _speed_tile(summary: Summary | None) -> Tile | None:
    """Return the tile of the tokens trained in a second, or None if the summary does not have the figure."""
    if summary is None or not summary.tokens_per_second:
        return None
    detail = "tokens a second"
    if len(summary.ranks) > 1:
        detail += f" over {len(summary.ranks)} ranks"
    return Tile("Speed", f"{summary.tokens_per_second:,.0f}", detail)


def _memory_tile(summary: Summary | None) -> Tile | None:
    """Return the tile of the highest peak memory of any rank beside the planned peak, or None if none was measured."""
    if summary is None or not summary.ranks:
        return None
    peak = max(rank.peak_memory_gib for rank in summary.ranks)
    detail = ""
    if summary.predicted_peak_memory_gib:
        detail = f"{summary.predicted_peak_memory_gib:.2f} GiB planned"
    return Tile("Peak memory", f"{peak:.2f} GiB", detail)
