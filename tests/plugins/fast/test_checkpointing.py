import pytest
from transformers.models.llama.modeling_llama import LlamaAttention

from recipes.planning.activation_checkpointing import layers_to_checkpoint
from tests.support.fast import also, as_plain, family_model, watched


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(1050, (0, False)), (1049, (1, False)), (600, (5, False)), (240, (9, False)), (239, (10, True))],
)
def test_only_as_many_layers_as_do_not_fit(budget, expected):
    assert layers_to_checkpoint(10, layer_bytes=100, input_bytes=10, budget=budget) == expected


@pytest.fixture
def recomputed(monkeypatch):
    """The layers whose attention has run, in order."""
    calls = []
    forward = LlamaAttention.forward

    def noting(module, *arguments, **named):
        if module.training and not module.q_proj.weight.is_meta:
            calls.append(module.layer_idx)
        return forward(module, *arguments, **named)

    monkeypatch.setattr(LlamaAttention, "forward", noting)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_less_room_means_more_layers_and_the_same_result(recipe, small_run, tmp_path, monkeypatch, recomputed):
    overrides = [*small_run[recipe], family_model(tmp_path, "llama", num_hidden_layers=6)]
    room_for_some_layers = {"sft": 1_100_000, "dpo": 1_400_000}[recipe]
    last_passes = []
    for budget in (10**9, room_for_some_layers, 0):
        monkeypatch.setattr("plugins.fast.path.activation_budget", lambda *_, budget=budget: budget)
        as_plain(recipe, *overrides)
        # Layer 5 ends a forward pass and is never recomputed, so all that runs after it is recomputation.
        end_of_last_forward = len(recomputed) - recomputed[::-1].index(5)
        last_passes.append(recomputed[end_of_last_forward:])
    assert (last_passes[0], last_passes[2]) == ([], [4, 3, 2, 1, 0])
    assert 0 < len(last_passes[1]) < 5


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("setting", "calls"), [("true", [0, 1, 1, 0]), ("false", [0, 1])])
@pytest.mark.parametrize("parts", [[], ["KERNELS"]])
def test_the_users_own_choice_stands(setting, calls, parts, small_run, recomputed):
    watched("sft", *small_run["sft"], f"train.activation_checkpointing={setting}", *also(*parts))
    assert recomputed == calls * 3  # steps
