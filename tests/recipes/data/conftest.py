import pytest

from recipes.config.compose import compose
from recipes.data.prepare import prepare_data
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.models.base_model import resolve_model


@pytest.fixture
def prepare(tiny_model):
    def prepared(rows, *overrides, pairs=False, plugins=None):
        config = compose("sft", [f"model.name={tiny_model}", *overrides], names_data=True)
        return prepare_data(
            config, resolve_model(config.model), plugins or {}, PAIRS if pairs else COMPLETIONS, table=rows
        )

    return prepared
