"""What a recipe cannot take whose reference is the model as it was before the first step."""

from __future__ import annotations

from collections.abc import Iterator

from recipes.core.config import Config

# With these, a new adapter changes nothing until it is trained.
NEUTRAL_INITS = (True, "gaussian")


def moves_reference(config: Config) -> Iterator[str]:
    if not config.adapter.enabled:
        return
    trouble = f"changes the base weights, which {config.recipe.upper()}'s reference shares. Use an adapter without it."
    if (bias := config.adapter.passed_on.get("bias", "none")) != "none":
        yield f"adapter.bias={bias} {trouble}"
    if config.adapter.start not in (*NEUTRAL_INITS, False, "orthogonal"):
        yield f"adapter.init_lora_weights={config.adapter.start} {trouble}"
