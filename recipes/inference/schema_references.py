"""Checks the `$ref`s of a JSON Schema. A place is a JSON pointer to a subschema, as a `$ref` writes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from recipes.core.errors import UserError

Subschemas = Mapping[str, dict[str, Any] | bool]  # by their places
References = Mapping[str, str]  # the place that each `$ref` points to, by the place that has it


def check_references(subschemas: Subschemas, references: References) -> None:
    """Refuse a `$ref` that points to no part of the schema, and a schema that only endless values fit."""
    for place, target in references.items():
        if target not in subschemas:
            raise UserError(f"the $ref at {place} points to {target[:200]}, where the schema has no subschema.")
    if "#" not in _finite_places(subschemas, references):
        raise UserError("no value fits the schema: it requires itself through $ref without end. Make that optional.")


def escaped_in_pointer(key: str) -> str:
    """Return a key as a JSON pointer writes it."""
    return key.replace("~", "~0").replace("/", "~1")


def _finite_places(subschemas: Subschemas, references: References) -> set[str]:
    """Return the places that a finite value can fit, working outwards from those that need no other."""
    needs = {place: _needs(place, subschemas, references) for place in subschemas}
    needed_by = defaultdict(list)
    for place, choices in needs.items():
        for needed in set().union(*choices):
            needed_by[needed].append(place)

    finite = {place for place, choices in needs.items() if not choices}
    newly_finite = list(finite)
    while newly_finite:
        known = newly_finite.pop()
        for place in needed_by[known]:
            needs[place] = [choice for choice in needs[place] if known not in choice]
            if not needs[place] and place not in finite:
                finite.add(place)
                newly_finite.append(place)
    return finite


def _needs(place: str, subschemas: Subschemas, references: References) -> list[set[str]]:
    """Return the subschemas that a value at `place` cannot do without, as sets of which it needs one each."""
    schema = subschemas[place]
    if isinstance(schema, bool):
        return []
    needed = [f"{place}/allOf/{index}" for index in range(len(schema.get("allOf", ())))]
    needed += _required_parts(place, schema)
    if place in references:
        needed.append(references[place])

    choices = [{inner} for inner in needed if inner in subschemas]
    for keyword in ("anyOf", "oneOf"):
        if schema.get(keyword):
            choices.append({f"{place}/{keyword}/{index}" for index in range(len(schema[keyword]))})
    return choices


def _required_parts(place: str, schema: Mapping[str, Any]) -> list[str]:
    """Return the places of the properties or the items that every value of an object's or an array's schema has."""
    if schema.get("type") in ("object", ["object"]):
        return [f"{place}/properties/{escaped_in_pointer(key)}" for key in schema.get("required", ())]
    if schema.get("type") not in ("array", ["array"]):
        return []
    least_items = schema.get("minItems", 0)
    listed_items = min(least_items, len(schema.get("prefixItems", ())))
    parts = [f"{place}/prefixItems/{index}" for index in range(listed_items)]
    if listed_items < least_items:
        parts.append(f"{place}/items")
    return parts
