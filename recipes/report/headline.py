"""The few figures at the top of a run's page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from recipes.report.records import ReportedRun, Series
from recipes.run_folder.schema import Summary


@dataclass(frozen=True)
class Tile:
    name: str
    value: str
    detail: str = ""
    tone: str = ""  # of the detail: better or worse


def tiles(run: ReportedRun, metrics: Mapping[str, Series]) -> Iterator[Tile]:
    summary, loss = run.summary, metrics.get("loss", Series())
    accuracy, held_out = metrics.get("eval_rewards/accuracies"), metrics.get("eval_loss")
    # The summary's scores are those of the model that was kept, which need not be the last step's.
    final = (summary.eval_after if summary else None) or {}
    if accuracy and accuracy.steps and accuracy.steps[-1] > 0:
        yield _reward_accuracy(run, accuracy, final.get("reward_accuracy"))
    if run.settings.get("rewards") and (rewards := metrics.get("eval_reward", Series())).values:
        yield _held_out_reward(rewards, final.get("reward"))
    elif held_out and held_out.steps:
        yield _held_out_loss(held_out, final.get("loss"))
    if summary and summary.drift is not None:
        yield Tile("Drift", f"{summary.drift:.3f}", "nats a token, on general prompts")
    if not run.settings.get("rewards"):  # a policy's loss says nothing of it
        yield from _training_loss(summary, loss)

    steps, planned = summary.steps if summary else max([0, *loss.steps[-1:], *loss.gaps[-1:]]), run.outline.steps
    tokens = metrics.get("num_tokens", Series()).values
    yield Tile(
        "Steps",
        f"{steps:,}" + (f" of {planned:,}" if planned and planned != steps else ""),
        f"{tokens[-1]:,.0f} tokens" if tokens else "",
    )
    if summary and summary.tokens_per_second:
        ranks = f" over {len(summary.ranks)} ranks" if len(summary.ranks) > 1 else ""
        yield Tile("Speed", f"{summary.tokens_per_second:,.0f}", f"tokens a second{ranks}")
    if summary and summary.ranks:
        peak, predicted = max(rank.peak_memory_gib for rank in summary.ranks), summary.predicted_peak_memory_gib
        yield Tile("Peak memory", f"{peak:.2f} GiB", f"{predicted:.2f} GiB planned" if predicted else "")


def _reward_accuracy(run: ReportedRun, accuracy: Series, final: float | None) -> Tile:
    if final is None:
        final = accuracy.values[-1]
    detail = "of held-out pairs"
    if run.verdict and run.verdict.margins_near_zero:
        detail = "no gain: the margins are near zero"
    return Tile("Reward accuracy", f"{final:.1%}", detail)


def _training_loss(summary: Summary | None, loss: Series) -> Iterator[Tile]:
    if summary and summary.train_loss is not None:
        last = f"; last {loss.values[-1]:.4f}" if loss.values else ""
        yield Tile("Training loss", f"{summary.train_loss:.4f}", f"mean{last}")
    elif loss.values:
        yield Tile("Training loss", f"{loss.values[-1]:.4f}", f"at step {loss.steps[-1]:,}")


def _held_out_reward(series: Series, final: float | None) -> Tile:
    before, after = series.values[0], series.values[-1] if final is None else final
    tone = "" if after == before else "better" if after > before else "worse"
    return Tile("Held-out reward", f"{after:.3f}", f"{after - before:+.3f} from {before:.3f}", tone)


def _held_out_loss(series: Series, final: float | None) -> Tile:
    after = series.values[-1] if final is None else final
    if series.steps[-1] == 0:
        return Tile("Held-out loss", f"{after:.4f}", "before training")
    if series.steps[0] != 0 or not (before := series.values[0]):
        return Tile("Held-out loss", f"{after:.4f}")
    tone = "" if after == before else "better" if after < before else "worse"
    when = f", at step {series.steps[-1]:,}" if final is None else ""
    return Tile("Held-out loss", f"{after:.4f}", f"{after / before - 1:+.1%} from {before:.4f}{when}", tone)
