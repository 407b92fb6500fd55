"""The schema that is found in a run's replies accepts each as it was written, and has nothing of their values."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.data.reply_shape import Shape, parsed_object, reply_schema
from tests.support.grammars import accepts, record

pytestmark = pytest.mark.quick
NUMBER, STRING = {"type": "number"}, {"type": "string"}
KEYS = st.sampled_from(["a", "b", "é", "😀", "", "a/b", '"', "\\", "\n", "$ref", "${x}"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6)
STYLES = st.sampled_from(
    [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 40}, {"separators": (" , ", " : ")}]
)


def schema_for(replies):
    """With each reply in a batch of its own that has been through the cache."""
    total = Shape()
    for reply in replies:
        batch = Shape()
        batch.add_value(reply)
        total.add(Shape.from_json(json.loads(json.dumps(batch.to_json()))))
    return reply_schema(total)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=3), STYLES, st.booleans())
def test_every_reply_is_accepted_exactly_as_written(values, style, ensure_ascii):
    texts = [json.dumps({"id": 1} | value, ensure_ascii=ensure_ascii, **style) for value in values]
    texts = [text for text in texts if parsed_object(text) is not None]
    schema = schema_for([parsed_object(text) for text in texts] * 3)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        assert accepts(schema, text)


def test_a_record_has_its_keys_in_order_and_types_that_leave_room():
    replies = [
        {"name": "Ada", "age": 36, "tags": [], "to": None, "spare": None},
        {"name": "Bo", "title": "Dr", "age": 4, "tags": [], "to": {"zip": "1"}, "spare": None},
    ]
    schema = schema_for(replies * 3)
    expected = record(
        name=STRING,
        title=STRING,
        age=NUMBER,
        tags={"type": "array", "items": {}},
        to=record(zip=STRING) | {"type": ["null", "object"]},
        spare={},
    )
    expected["required"].remove("title")
    assert schema == expected
    assert list(schema["properties"]) == list(expected["properties"])


@pytest.mark.parametrize(
    "maps",
    [
        [{f"name {n}": n} for n in range(20)],
        [{"total": 1, f"name {n}": n} for n in range(20)],
        [{f"name {n % 4}": n} for n in range(20)],
        [{f"name {n}": n for n in range(101)}] * 3,
        [{"a": 1, "b": 2}, {"b": 1, "a": 2}] * 3,
    ],
)
def test_keys_that_vary_or_change_places_make_a_map(maps):
    schema = schema_for([{"stock": stock} for stock in maps])
    assert schema == record(stock={"type": "object", "additionalProperties": NUMBER})


@pytest.mark.parametrize(
    "text",
    [
        "yes",
        "[1]",
        '{"a": 1} and so on',
        '```json\n{"a": 1}\n```',
        '{"a": NaN}',
        '{"a": 1, "a": 2}',
        '{"a":     1}',
        '{"a": "\\/"}',
        '{"a": "\\ud800"}',
        '{"\\u0061": 1}',
        '{"a":' * 5000,
    ],
    ids=lambda text: text[:20],
)
def test_a_reply_that_a_schema_would_not_allow_gives_no_shape(text):
    assert parsed_object(text) is None
