"""Finds the shape that all of a run's replies share, if they are JSON objects, and writes it as a JSON Schema.

The schema accepts every reply as it was written. It has keys and types, and nothing of the values.
"""

from __future__ import annotations

import graphlib
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from recipes.answers.json_text import is_written_as_allowed, parse_strictly

_MAX_DEPTH = 12  # values that lie deeper may be anything
_MAX_KEYS = 100  # an object that has had more different keys is a map
_MAX_SCHEMA_LENGTH = 30_000  # in characters; well within the limits on any schema
# A key that fewer objects have may be a value of a row, such as a name. The next row could have another.
_MIN_USES_OF_A_KEY = 3
_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",  # a new row may need a fraction where all others had whole numbers
    float: "number",
    type(None): "null",
}


@dataclass
class Shape:
    """What the values at one place in the replies have been."""

    count: int = 0
    types: set[str] = field(default_factory=set)
    items: Shape | None = None  # of the arrays among them
    object_count: int = 0
    fields: dict[str, Shape] = field(default_factory=dict)  # of the objects, until they turn out to be maps
    neighbours: set[tuple[str, str]] = field(default_factory=set)  # each key with a key that has come right after it
    map_values: Shape | None = None  # takes the place of `fields` once there are too many keys

    def add_value(self, value: Any, depth: int = 0) -> None:
        """Widen this shape so that it covers a parsed JSON value."""
        self.count += 1
        if depth == _MAX_DEPTH:
            return
        self.types.add(_TYPE_NAMES[type(value)])
        if isinstance(value, list):
            self.items = self.items or Shape()
            for item in value:
                self.items.add_value(item, depth + 1)
        elif isinstance(value, dict):
            self.object_count += 1
            for key, item in value.items():
                self._shape_under(key).add_value(item, depth + 1)
            if not self.map_values:
                self.neighbours.update(itertools.pairwise(value))

    def add(self, other: Shape) -> None:
        """Widen this shape so that it covers all that another shape does."""
        self.count += other.count
        self.types |= other.types
        self.object_count += other.object_count
        if other.items:
            self.items = self.items or Shape()
            self.items.add(other.items)
        if other.map_values:
            self._become_map().add(other.map_values)
        for key, shape in other.fields.items():
            self._shape_under(key).add(shape)
        if not self.map_values:
            self.neighbours |= other.neighbours

    def schema(self) -> dict[str, Any]:
        """Return the JSON Schema of this shape. Where no value but null was seen, any value is allowed."""
        if self.types <= {"null"}:
            return {}
        schema: dict[str, Any] = {"type": sorted(self.types)}
        if len(self.types) == 1:
            (schema["type"],) = self.types
        if self.items:
            schema["items"] = self.items.schema()
        if self.object_count:
            schema |= self._object_keywords()
        return schema

    def to_json(self) -> dict[str, Any]:
        """Return the shape as values that `json.dumps` can write and `from_json` can read back."""
        return {
            "count": self.count,
            "types": sorted(self.types),
            "items": self.items and self.items.to_json(),
            "object_count": self.object_count,
            "fields": [(key, shape.to_json()) for key, shape in self.fields.items()],
            "neighbours": sorted(self.neighbours),
            "map_values": self.map_values and self.map_values.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Shape:
        """Rebuild a shape from what `to_json` returned."""
        return cls(
            count=stored["count"],
            types=set(stored["types"]),
            items=stored["items"] and cls.from_json(stored["items"]),
            object_count=stored["object_count"],
            fields={key: cls.from_json(shape) for key, shape in stored["fields"]},
            neighbours={(first, second) for first, second in stored["neighbours"]},
            map_values=stored["map_values"] and cls.from_json(stored["map_values"]),
        )

    def _shape_under(self, key: str) -> Shape:
        """Return the shape that the objects' values under this key are added to."""
        if key in self.fields:
            return self.fields[key]
        if self.map_values or len(self.fields) == _MAX_KEYS:
            return self._become_map()
        self.fields[key] = Shape()
        return self.fields[key]

    def _become_map(self) -> Shape:
        """Forget the objects' keys, and return the one shape of all their values."""
        if not self.map_values:
            self.map_values = self._all_values()
            self.fields = {}
            self.neighbours = set()
        return self.map_values

    def _all_values(self) -> Shape:
        """Return the shape of the objects' values, whatever their keys."""
        if self.map_values:
            return self.map_values
        values = Shape()
        for shape in self.fields.values():
            values.add(shape)
        return values

    def _object_keywords(self) -> dict[str, Any]:
        """Return the keywords that describe the objects: as records with fixed keys, or else as maps with any keys."""
        required = {key for key, shape in self.fields.items() if shape.count == self.object_count}
        has_rare_key = any(shape.count < _MIN_USES_OF_A_KEY for shape in self.fields.values())
        keys = self._keys_in_order()
        if required and keys and not has_rare_key:
            return {
                "properties": {key: self.fields[key].schema() for key in keys},
                "required": [key for key in keys if key in required],
                "additionalProperties": False,
            }

        values = self._all_values()
        if len(values.types - {"null"}) == 1:
            return {"additionalProperties": values.schema()}
        return {}

    def _keys_in_order(self) -> list[str] | None:
        """Return the keys in an order that every object kept to, or None if the objects disagree."""
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(self.fields, ()))
        for first, second in sorted(self.neighbours):
            sorter.add(second, first)
        try:
            return list(sorter.static_order())
        except graphlib.CycleError:
            return None


def reply_schema(replies: Shape) -> dict[str, Any] | None:
    """Return the JSON Schema for the shape of a run's replies, or None if they have none or it is too large."""
    if not replies.count:
        return None
    schema = replies.schema()
    if len(json.dumps(schema)) > _MAX_SCHEMA_LENGTH:
        return None
    return schema


def parsed_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object that a reply is. Return None for other text, or JSON that a schema would not allow."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        value = parse_strictly(text)
    except ValueError:
        return None
    if not is_written_as_allowed(text):
        return None
    return value
