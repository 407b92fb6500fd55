"""From the two models' scores to the figures that compare them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from recipes.core.rows import LOSS_BY_TOKEN, Row, RowKind, Scored
from recipes.evaluate.intervals import Comparison, Sample, ranking
from recipes.images.references import PromptIds, images_of

FROM_CHANCE = "reward accuracy vs 50%"
_LARGEST_EXPONENT = 700
_BY_LABEL = ("good_reward", "bad_reward")
ScoreOneRow = Callable[[Sequence[Scored], Sequence[Scored]], Mapping[str, float]]


def recipe_figures(
    scores: Sequence[Scored], of_reference: Sequence[Scored], rows: int, of_recipe: ScoreOneRow
) -> list[Mapping[str, float]]:
    """Return each row's figures. The part of a loss that is a mean over tokens counts for more in a longer row."""
    each = len(scores) // rows
    mean_length = statistics.fmean(len(first.log_probs) for first in scores[::each])
    of_rows: list[Mapping[str, float]] = []
    for start in range(0, len(scores), each):
        figures = dict(of_recipe(scores[start : start + each], of_reference[start : start + each]))
        if LOSS_BY_TOKEN in figures:
            by_token, weight = figures.pop(LOSS_BY_TOKEN), len(scores[start].log_probs) / mean_length
            figures["loss"] = figures["loss"] - by_token + weight * by_token
        of_rows.append(figures)
    return of_rows


def compare_scores(
    kind: RowKind,
    rows: Sequence[Row],
    base: Sequence[Scored],
    tuned: Sequence[Scored],
    of_recipe: Sequence[Sequence[Mapping[str, float]]],
) -> Iterator[tuple[str, Comparison]]:
    """There is a score for each of a row's sequences. Perplexity and token accuracy are those of its first.

    Where the two cut a reply into other tokens, both are counted by the tuned model's.
    """
    prompts, each = [PromptIds(kind.prompt(row), images_of(row)) for row in rows], len(base) // len(rows)
    if of_recipe:
        yield from _of_the_recipe(Sample(prompts), *of_recipe)
    base, tuned = base[::each], tuned[::each]
    if not any(wanted := list(map(kind.shows_a_good_reply, rows))):
        return
    base, tuned = (list(itertools.compress(side, wanted)) for side in (base, tuned))
    prompts = list(itertools.compress(prompts, wanted))
    tokens = Sample(prompts, [len(one.log_probs) for one in tuned])
    losses = ([-float(one.log_probs.sum()) for one in side] for side in (base, tuned))
    loss = tokens.numbers("loss", *losses, better=-1)
    base_loss, tuned_loss = (side.through(lambda value: max(value, 0.0)) for side in (loss.base, loss.tuned))
    loss = dataclasses.replace(loss, base=base_loss, tuned=tuned_loss)
    if not of_recipe:
        yield "loss", loss
    of_first = f", {kind.first_sequence}" * (each > 1)
    yield "perplexity", _perplexity(f"perplexity{of_first}", loss)
    if all(len(one.log_probs) == len(other.log_probs) for one, other in zip(base, tuned, strict=True)):
        right = ([int(one.is_top1.sum()) for one in side] for side in (base, tuned))
        yield "token_accuracy", tokens.shares(f"token accuracy{of_first}", *right)


def _of_the_recipe(rows: Sample, *sides: Sequence[Mapping[str, float]]) -> Iterator[tuple[str, Comparison]]:
    """The base model's figures for each row, and then the tuned one's."""
    good, bad = ([[row[name] for row in side if name in row] for side in sides] for name in _BY_LABEL)
    if good[0] and bad[0]:
        yield "ranking_accuracy", ranking("good ranked above bad", good, bad)
    for name in (name for name in sides[0][0] if name not in _BY_LABEL):
        base, tuned = ([row[name] for row in side] for side in sides)
        if name == "reward_margin":
            ranked = ([margin > 0 for margin in side] for side in (base, tuned))
            label, chance = ("reward accuracy", None) if any(base) else (FROM_CHANCE, 0.5)
            yield "reward_accuracy", rows.hits(label, *ranked, chance=chance)
        yield name, rows.numbers(name.replace("_", " "), base, tuned, better=-1 if name.endswith("loss") else 1)


def _perplexity(label: str, loss: Comparison) -> Comparison:
    def exp(value: float) -> float:
        return math.exp(min(value, _LARGEST_EXPONENT))

    base = loss.base.through(exp)
    change = loss.change.through(lambda step: base.value * (exp(step) - 1))
    return dataclasses.replace(loss, label=label, base=base, tuned=loss.tuned.through(exp), change=change)
