"""Turns two models' scores of the rows' tokens into figures: loss, perplexity, token accuracy and the recipe's own."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recipes.core.margins import is_near_zero
from recipes.core.rows import LOSS_BY_TOKEN, Row, RowKind, Scored
from recipes.evaluate.intervals import Comparison, Sample, compare_ranking
from recipes.images.references import PromptIds, images_of

FROM_CHANCE = "reward accuracy vs 50%"
_LARGEST_EXPONENT = 700
# The implicit rewards that a preference recipe's `score` may return: one for a pair, or one for a labelled row.
_MARGIN = "reward_margin"
_OF_GOOD_ROW = "good_reward"
_OF_BAD_ROW = "bad_reward"

RowFigures = Mapping[str, float]
ScoreOneRow = Callable[[Sequence[Scored], Sequence[Scored]], RowFigures]


@dataclass(frozen=True)
class RecipeFigures:
    """What the recipe's `score` returned for each row, for both models."""

    base: Sequence[RowFigures]
    tuned: Sequence[RowFigures]

    def have_no_margin(self, train_settings: Mapping[str, Any]) -> bool:
        """Return whether both models' mean margins are near zero, by the rule that the run's own verdict uses."""
        margins = [_mean_margin(self.base), _mean_margin(self.tuned)]
        return all(margin is not None and is_near_zero(margin, train_settings) for margin in margins)


def figures_by_row(
    scores: Sequence[Scored], reference_scores: Sequence[Scored], row_count: int, score_row: ScoreOneRow
) -> list[RowFigures]:
    """Return what `score_row` gives each row, from a model's and its reference's scores of the row's sequences.

    The part of a loss that is a mean over tokens counts for more in a longer row.
    """
    sequences_per_row = len(scores) // row_count
    mean_length = statistics.fmean(len(first.log_probs) for first in scores[::sequences_per_row])

    by_row: list[RowFigures] = []
    for start in range(0, len(scores), sequences_per_row):
        end = start + sequences_per_row
        figures = dict(score_row(scores[start:end], reference_scores[start:end]))
        if LOSS_BY_TOKEN in figures:
            by_token = figures.pop(LOSS_BY_TOKEN)
            weight = len(scores[start].log_probs) / mean_length
            figures["loss"] = figures["loss"] - by_token + weight * by_token
        by_row.append(figures)
    return by_row


def compare_scores(
    kind: RowKind,
    rows: Sequence[Row],
    base: Sequence[Scored],
    tuned: Sequence[Scored],
    recipe_figures: RecipeFigures | None,
) -> dict[str, Comparison]:
    """Compare two models by the recipe's figures or else by the tokens' loss, and by perplexity and token accuracy.

    `base` and `tuned` have a score for each of a row's sequences. The figures of tokens are those of a row's first
    sequence, on the rows that show a good reply. Where two tokenizers differ, the tuned model's tokens are counted.
    """
    prompts = [PromptIds(kind.prompt(row), images_of(row)) for row in rows]
    metrics = {}
    if recipe_figures:
        metrics = _compare_recipe_figures(Sample(prompts), recipe_figures)

    good_rows = [position for position, row in enumerate(rows) if kind.shows_a_good_reply(row)]
    if not good_rows:
        return metrics
    sequences_per_row = len(base) // len(rows)
    base = [base[position * sequences_per_row] for position in good_rows]
    tuned = [tuned[position * sequences_per_row] for position in good_rows]
    tokens = Sample([prompts[position] for position in good_rows], _token_counts(tuned))

    loss = tokens.compare_means("loss", _summed_losses(base), _summed_losses(tuned), better=-1)
    loss = replace(loss, base=loss.base.at_least(0.0), tuned=loss.tuned.at_least(0.0))
    if not recipe_figures:
        metrics["loss"] = loss

    of_which = f", {kind.first_sequence}" if sequences_per_row > 1 else ""
    metrics["perplexity"] = _as_perplexity(f"perplexity{of_which}", loss)
    if _token_counts(base) == _token_counts(tuned):
        label = f"token accuracy{of_which}"
        metrics["token_accuracy"] = tokens.compare_shares(label, _top1_counts(base), _top1_counts(tuned))
    return metrics


def _compare_recipe_figures(rows: Sample, figures: RecipeFigures) -> dict[str, Comparison]:
    """Compare the mean of each figure that the recipe returned, and how often its implicit rewards rank rightly."""
    metrics = {}
    good = [_values_of(_OF_GOOD_ROW, figures.base), _values_of(_OF_GOOD_ROW, figures.tuned)]
    bad = [_values_of(_OF_BAD_ROW, figures.base), _values_of(_OF_BAD_ROW, figures.tuned)]
    if good[0] and bad[0]:
        metrics["ranking_accuracy"] = compare_ranking("good ranked above bad", good, bad)

    for name in figures.base[0]:
        if name in (_OF_GOOD_ROW, _OF_BAD_ROW):
            continue
        base = [row[name] for row in figures.base]
        tuned = [row[name] for row in figures.tuned]
        if name == _MARGIN:
            metrics["reward_accuracy"] = _compare_ranked_pairs(rows, base, tuned)
        better = -1 if name.endswith("loss") else 1
        metrics[name] = rows.compare_means(name.replace("_", " "), base, tuned, better=better)
    return metrics


def _compare_ranked_pairs(pairs: Sample, base_margins: Sequence[float], tuned_margins: Sequence[float]) -> Comparison:
    """Compare the shares of pairs whose margin is above 0. A base model that ties on every pair stands for chance."""
    base = [margin > 0 for margin in base_margins]
    tuned = [margin > 0 for margin in tuned_margins]
    if any(base_margins):
        return pairs.compare_hits("reward accuracy", base, tuned)
    return pairs.compare_hits(FROM_CHANCE, base, tuned, chance=0.5)


def _mean_margin(rows: Sequence[RowFigures]) -> float | None:
    """Return the mean margin of pairs, or else the margin between good rows and bad ones, or None without either."""
    margins = _values_of(_MARGIN, rows)
    if margins:
        return statistics.fmean(margins)

    good = _values_of(_OF_GOOD_ROW, rows)
    bad = _values_of(_OF_BAD_ROW, rows)
    if good and bad:
        return statistics.fmean(good) - statistics.fmean(bad)
    return None


def _as_perplexity(label: str, loss: Comparison) -> Comparison:
    """Turn a comparison of losses, in nats a token, into a comparison of perplexities with the same verdict."""

    def exp(value: float) -> float:
        return math.exp(min(value, _LARGEST_EXPONENT))

    base = loss.base.transformed(exp)
    change = loss.change.transformed(lambda loss_change: base.value * (exp(loss_change) - 1))
    return replace(loss, label=label, base=base, tuned=loss.tuned.transformed(exp), change=change)


def _values_of(name: str, rows: Sequence[RowFigures]) -> list[float]:
    """Return a figure's value in each row that has the figure."""
    return [row[name] for row in rows if name in row]


def _token_counts(scores: Sequence[Scored]) -> list[int]:
    """Return for each sequence the number of its tokens that carry loss."""
    return [len(scored.log_probs) for scored in scores]


def _summed_losses(scores: Sequence[Scored]) -> list[float]:
    """Return for each sequence the sum of its tokens' losses."""
    return [-float(scored.log_probs.sum()) for scored in scores]


def _top1_counts(scores: Sequence[Scored]) -> list[int]:
    """Return for each sequence the number of its tokens that were the model's likeliest."""
    return [int(scored.is_top1.sum()) for scored in scores]
