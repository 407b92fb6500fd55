"""Checks how a run's ranks are grouped.

`parallel.context` is the number of ranks that share each row, and `parallel.replicas` the number of copies of a sharded
model.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from recipes.compat.models import why_no_attention_by_row
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.run import Plan
from recipes.models.mixers import mixers_of
from recipes.planning.workload import Workload


def grouping_problems(config: Config, layout: ParallelLayout, ranks: int) -> Iterator[str]:
    """Yield the problems with `parallel.context` and `parallel.replicas` that can be found without the model."""
    context = config.parallel.context
    replicas = config.parallel.replicas

    if context != "auto" and context != 1:
        if ranks % context:
            yield _does_not_divide("parallel.context", context, ranks)
        elif not layout.splits_rows:
            yield f"parallel.context={context} does not go with parallel={layout.name}. Use parallel=ddp or fsdp."

    if replicas != "auto" and replicas != 1:
        if ranks % replicas:
            yield _does_not_divide("parallel.replicas", replicas, ranks)
        elif not layout.replicates:
            yield f"parallel.replicas={replicas} does not go with parallel={layout.name}. Use parallel=fsdp."

    setting = _setting_that_keeps_rows_whole(config)
    if setting and context not in ("auto", 1):
        yield f"parallel.context splits padding-free rows, which {setting} rules out. Leave one of them out."


def usable_context_sizes(config: Config, meta_model: Any, outline: Plan, workload: Workload) -> list[int]:
    """Return the values of `parallel.context` that a plan may try, smallest first.

    Raise a UserError if the user has asked for a value that does not work with this model or these rows.
    """
    reason = _why_rows_stay_whole(config, meta_model, workload)
    if reason:
        sizes = [1]
    else:
        heads = meta_model.config.get_text_config().num_attention_heads
        sizes = [size for size in _divisors(outline.placement.world_size) if heads % size == 0]
        reason = f"it must divide the model's {heads} heads"

    if outline.context not in sizes:
        raise UserError(
            f"parallel.context={outline.context} cannot split this model's rows: {reason}. Use {_join_with_or(sizes)}."
        )
    if config.parallel.context == "auto" and outline.layout.splits_rows:
        return sizes
    return [outline.context]


def _why_rows_stay_whole(config: Config, meta_model: Any, workload: Workload) -> str | None:
    """Return the reason why no row can be split over ranks, or None if rows can be split."""
    if workload.pixel_values_per_token:
        return "a row with an image stays whole"

    text_config = meta_model.config.get_text_config()
    if mixers_of(meta_model):
        return f"the recurrent layers of a {text_config.model_type} model need whole rows"

    reason = _setting_that_keeps_rows_whole(config) or why_no_attention_by_row(meta_model, has_mixers=False)
    if reason:
        return reason

    threshold = _longrope_threshold(text_config)
    if threshold and workload.longest > threshold:
        return f"a {text_config.model_type} model's positions depend on the whole row beyond {threshold:,} tokens"
    return None


def _longrope_threshold(text_config: Any) -> int | None:
    """Return the length of a row beyond which the model switches to other rotary factors, if it does."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"):
        return rope["original_max_position_embeddings"]
    # A preset's shape has no rotary factors, and only says where they would begin.
    return getattr(text_config, "original_max_position_embeddings", None)


def _setting_that_keeps_rows_whole(config: Config) -> str | None:
    """Return the setting, as the user would write it, that rules out context parallelism, if the config has one."""
    if config.speed == "off" or not config.plugins.get("speed"):
        return "speed=off"
    if config.trainer_settings.get("neftune_noise_alpha"):
        return "train.neftune_noise_alpha"
    return None


def _does_not_divide(key: str, count: int, ranks: int) -> str:
    """Return the message for a `key` whose value does not divide the number of ranks."""
    fix = f"Use {_join_with_or(_divisors(ranks))}"
    if ranks < count:
        fix += f", or add devices={count}"
    noun = "ranks" if ranks > 1 else "rank"
    return f"{key}={count} does not divide this run's {ranks} {noun}. {fix}."


def _divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def _join_with_or(numbers: list[int]) -> str:
    """Return the numbers as in "1, 2 or 4"."""
    *others, last = (str(number) for number in numbers)
    if not others:
        return last
    return f"{', '.join(others)} or {last}"
