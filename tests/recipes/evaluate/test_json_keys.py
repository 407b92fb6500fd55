"""A reply in JSON is right only with its reference's keys, each once."""

import pytest

from recipes.evaluate.tasks.findings import Answered
from recipes.evaluate.tasks.json_keys import key_faults
from recipes.evaluate.tasks.objects import grade_json
from recipes.methods.rewards.functions import find_reward

pytestmark = pytest.mark.quick
DUE = '{"name": "Ada", "to": {"zip": 7}, "items": [{"id": 1}]}'
INVENTS = DUE.replace('"to"', '"age": 3, "to"')
REPEATS = DUE.replace('"to"', '"name": "Ada", "to"')


@pytest.mark.parametrize(
    ("reply", "faults"),
    [
        ('{"items": [{"id": 2}, {"id": 3}], "to": {"zip": null}, "name": 1}', []),
        (INVENTS, [("invented", "age")]),
        (REPEATS, [("repeated", "name")]),
        (DUE.replace('"id": 1', '"id": 1, "id": 1'), [("repeated", "id")]),
        (DUE.replace('"id"', '"ID"'), [("missing", "items.id"), ("invented", "items.ID")]),
        (DUE.replace('"to": {"zip": 7}', '"to.zip": 7'), [("missing", "to"), ("invented", "to.zip")]),
        (DUE.replace('{"zip": 7}', "7"), [("missing", "to.zip")]),
        ("[" * 300 + "]" * 300, []),
        ("no JSON", []),
    ],
)
def test_keys_are_compared_at_every_depth(reply, faults):
    assert key_faults(reply, DUE) == faults


def test_an_invented_or_repeated_key_makes_a_reply_wrong():
    found = grade_json([Answered("line", "prompt", DUE, "{}", reply) for reply in (DUE, INVENTS, INVENTS, REPEATS)])

    tuned = {name: metric.tuned.value for name, metric in found.metrics.items()}
    assert tuned == {"json_valid": 3 / 4, "key_accuracy": 1 / 4, "field_accuracy": 3 / 4}
    assert found.metrics["key_accuracy"].base.value == 0
    assert list(found.is_right.values()) == [True, False, False, False]
    assert found.notes == [
        "a key is invented in 2 of the tuned model's 4 replies, most often 'age'",
        "a key is repeated in 1 of the tuned model's 4 replies, most often 'name'",
    ]


def test_the_reward_for_valid_json_is_not_earned_by_a_repeated_key():
    assert find_reward("valid_json").function(completions_without_thought=[DUE, REPEATS]) == [True, False]
