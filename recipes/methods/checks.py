"""Checks of the settings that several methods share. Each yields problems, with their fixes."""

from __future__ import annotations

from collections.abc import Iterator

from recipes.core.config import Config

# The starts of an adapter, beside the neutral ones, that leave the base weights as they are.
_HARMLESS_STARTS = (False, "orthogonal")


def reference_problems(config: Config) -> Iterator[str]:
    """Yield the adapter's settings that change the base weights, which a method's reference needs unchanged."""
    adapter = config.adapter
    if not adapter.enabled:
        return
    trouble = f"changes the base weights, which {config.recipe.upper()}'s reference shares. Use an adapter without it."
    bias = adapter.passed_on.get("bias", "none")
    if bias != "none":
        yield f"adapter.bias={bias} {trouble}"
    if not adapter.starts_neutral and adapter.start not in _HARMLESS_STARTS:
        yield f"adapter.init_lora_weights={adapter.start} {trouble}"


def beta_problems(config: Config) -> Iterator[str]:
    """Yield a problem unless `train.beta`, which scales a reply's gain over the reference, is above 0."""
    beta = config.trainer_settings["beta"]
    if not beta > 0:
        yield f"train.beta={beta}: expected a number above 0, such as 0.1."
