"""A long opening that all prompts share is read once, and the replies stay what they were."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes.inference import classes
from recipes.models.batch import Batch
from recipes.models.decoding import decode
from tests.support.tiny import make_model

pytestmark = pytest.mark.quick

OPENING = [5 + 7 * index % 300 for index in range(90)]
PROMPTS = [[*OPENING, *range(20 + row, 21 + 4 * row)] for row in range(4)]
SLIDING = {"intermediate_size": 128, "num_key_value_heads": 2, "sliding_window": 16}


def load(family, **settings):
    return AutoModelForCausalLM.from_pretrained(make_model("model", family, **settings)).eval()


def tokens_read_by(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize(
    ("family", "settings", "is_shared"), [("llama", {}, True), ("gpt2", {}, True), ("mistral", SLIDING, False)]
)
def test_replies_after_a_shared_opening_are_those_of_each_prompt_alone(family, settings, is_shared):
    model = load(family, **settings)
    alone = [decode(model, [prompt], 8)[0] for prompt in PROMPTS]
    counts = tokens_read_by(model)
    assert decode(model, PROMPTS, 8, shares_opening=True) == alone
    assert (sum(counts) < 3 * len(OPENING)) is is_shared


def test_classes_after_a_shared_opening_are_as_likely_as_for_each_prompt_alone():
    model = load("llama")
    labels = {"a": [30, 1], "b": [31, 40, 1], "c": [31, 41, 1]}
    with torch.no_grad():
        alone = [classes.classify(model, [prompt], labels, needs_probability=True)[0] for prompt in PROMPTS]
        counts = tokens_read_by(model)
        together = classes.classify(model, PROMPTS, labels, needs_probability=True)
    assert [name for name, _ in together] == [name for name, _ in alone]
    assert [probability for _, probability in together] == pytest.approx([one for _, one in alone], abs=1e-5)
    assert sum(counts) < 3 * len(OPENING)


def test_prompts_that_are_all_the_same_keep_their_last_token_unread():
    model = load("llama")
    batch = Batch.with_opening_read(model, [OPENING] * 2)
    batch.prefill(model)
    assert batch.cache.get_seq_length() == len(OPENING) - 1
    assert decode(model, [OPENING] * 2, 4, shares_opening=True) == decode(model, [OPENING], 4) * 2
