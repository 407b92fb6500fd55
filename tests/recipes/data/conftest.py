import pytest

from recipes.config.compose import compose
from recipes.data.prepare import prepare_data
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.models.base_model import resolve_model


@pytest.fixture
def prepare(tiny_model):
    """Return a function that prepares `rows` for the tiny model. With `rows=None`, the overrides name the data."""

    def prepared(rows, *overrides, pairs=False, plugins=None):
        config = compose("sft", [f"model.name={tiny_model}", *overrides], names_data=True)
        kind = PAIRS if pairs else COMPLETIONS
        return prepare_data(config, resolve_model(config.model), plugins or {}, kind, table=rows)

    return prepared
