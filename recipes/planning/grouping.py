"""How ranks are grouped: those that share each row, and those that hold one copy of a sharded model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from recipes.compat.models import why_no_attention_by_row
from recipes.core.config import Config
from recipes.core.layout import ParallelLayout
from recipes.models.mixers import mixers_of


def grouping_problems(config: Config, layout: ParallelLayout, ranks: int) -> Iterator[str]:
    """What can be said without the model."""
    keys = {"context": (layout.splits_rows, "ddp or fsdp"), "replicas": (layout.replicates, "fsdp")}
    for key, (is_taken, layouts) in keys.items():
        if (count := getattr(config.parallel, key)) in ("auto", 1):
            continue
        if ranks % count:
            more = f", or add devices={count}" * (ranks < count)
            fix = f"Use {_either(divisors(ranks))}{more}."
            yield f"parallel.{key}={count} does not divide this run's {_ranks(ranks)}. {fix}"
        elif not is_taken:
            yield f"parallel.{key}={count} does not go with parallel={layout.name}. Use parallel={layouts}."
    if config.parallel.context not in ("auto", 1) and (setting := _keeps_rows_whole(config)):
        yield f"parallel.context splits padding-free rows, which {setting} rules out. Leave one of them out."


def contexts_for(config: Config, model: Any, ranks: int, longest: int) -> tuple[list[int], str]:
    """The values of `parallel.context` that work for this model without weights, and why no others do."""
    text = model.config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if mixers_of(model):
        return [1], f"the recurrent layers of a {text.model_type} model need whole rows"
    if reason := _keeps_rows_whole(config) or why_no_attention_by_row(model, has_mixers=False):
        return [1], reason
    # A preset's shape has no rotary factors, and only says where they would begin.
    most = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    if (most := most or getattr(text, "original_max_position_embeddings", None)) and longest > most:
        return [1], f"a {text.model_type} model's positions depend on the whole row beyond {most:,} tokens"
    heads = text.num_attention_heads
    return [count for count in divisors(ranks) if heads % count == 0], f"it must divide the model's {heads} heads"


def context_problem(count: int, working: list[int], why: str) -> str:
    return f"parallel.context={count} cannot split this model's rows: {why}. Use {_either(working)}."


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def _keeps_rows_whole(config: Config) -> str | None:
    if config.speed == "off" or not config.plugins.get("speed"):
        return "speed=off"
    return "train.neftune_noise_alpha" if config.trainer_settings.get("neftune_noise_alpha") else None


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count > 1)}"


def _either(counts: list[int]) -> str:
    return " or ".join(filter(None, (", ".join(map(str, counts[:-1])), str(counts[-1]))))
