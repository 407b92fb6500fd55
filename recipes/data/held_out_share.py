"""Holds out the share of the training data that the config asks for, and explains where it has to differ from that."""

from __future__ import annotations

from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.data.examples import Remark, Remarks
from recipes.data.holdout import among, choose_held_out, count_among_unseen, replace_seen_rows, wanted_count
from recipes.data.stratify import RowClasses, StratifiedSampler, remarks_on_mix
from recipes.run_folder.prompts import SeenPrompts


def hold_out_a_share(
    prompts: NDArray[Any], classes: RowClasses | None, config: DatasetConfig, seen: SeenPrompts, remarks: Remarks
) -> NDArray[Any]:
    """Return a mask that holds out the configured share of the rows, none of which an earlier stage was trained on.

    The rows cover the `classes`, if those are given.
    If the number of held-out rows is not what was asked for, append the reason to `remarks`.
    """
    total = len(prompts)
    if config.eval_rows and config.eval_rows >= total:
        raise UserError(f"dataset.eval_rows={config.eval_rows} leaves none of the {total:,} rows. Lower it.")
    share = config.eval_fraction
    if config.eval_rows and config.eval_fraction:
        share = config.eval_rows / total

    is_held = _choose_among_all(prompts, classes, share, config)
    is_seen = among(prompts, seen.digests)
    planned = is_held.sum()
    if not (is_held & is_seen).any():
        _explain_missed_share(planned, total, share, remarks)
        if classes:
            remarks.extend(remarks_on_mix(classes, is_held))
        return is_held

    is_held = _choose_among_unseen(prompts, classes, is_held, is_seen, config.seed)
    held = is_held.sum()
    reason = f"an earlier stage was trained on the prompts of {is_seen.sum():,} of the {total:,} rows"
    if held < planned:
        fix = "For more, give new rows in dataset.eval_path."
        remarks.append(Remark(f"{reason}, so {held:,} are held out, not {planned:,}. {fix}", is_warning=True))
    else:
        remarks.append(Remark(f"{reason}, so none of those is held out"))
    return is_held


def _choose_among_all(
    prompts: NDArray[Any], classes: RowClasses | None, share: float | Literal["auto"], config: DatasetConfig
) -> NDArray[Any]:
    """Return a mask of the rows to hold out. They are drawn by class, if there are classes that can spare them."""
    if classes and share != 0:
        sampler = StratifiedSampler(prompts, classes.of_rows, config.seed)
        count = wanted_count(len(prompts), share, config.min_eval_rows)
        if share == "auto":
            count = sampler.auto_count(count)
        is_held = sampler.draw(count)
        if is_held is not None:
            return is_held
    return choose_held_out(prompts, share, config.seed, config.min_eval_rows)


def _choose_among_unseen(
    prompts: NDArray[Any], classes: RowClasses | None, is_planned: NDArray[Any], is_seen: NDArray[Any], seed: int
) -> NDArray[Any]:
    """Return a mask of rows that no earlier stage was trained on, to hold out in place of the planned rows."""
    if classes:
        sampler = StratifiedSampler(prompts[~is_seen], classes.of_rows[~is_seen], seed)
        is_drawn = sampler.draw(count_among_unseen(is_planned, is_seen))
        if is_drawn is not None:
            is_held = numpy.zeros(len(prompts), bool)
            is_held[~is_seen] = is_drawn
            return is_held
    return replace_seen_rows(prompts, is_planned, is_seen, seed)


def _explain_missed_share(held: int, total: int, share: float | Literal["auto"], remarks: Remarks) -> None:
    """Append a remark if "auto" held out no row, or if the number of held-out rows is far from the share asked for."""
    if share == "auto":
        if not held:
            remarks.append(Remark("no row is held out, as there are too few different prompts"))
        return

    asked = share * total
    if abs(held - asked) > 1 + asked / 2:
        warning = (
            f"{held:,} of {total:,} rows are held out, not {share:.0%}, since rows that share their first question "
            "stay together. Give held-out rows in dataset.eval_path."
        )
        remarks.append(Remark(warning, is_warning=True))
