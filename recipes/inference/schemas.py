"""Turns a JSON Schema into a rule of llguidance's grammar, or refuses it with the cause.

llguidance passes over some keywords, depending on the draft, and can be made to work for minutes. So it gets only a
checked copy of the schema, which has nothing but keywords that it enforces.
"""

from __future__ import annotations

import difflib
import functools
import importlib.metadata
import json
from typing import Any
from urllib.parse import unquote

from packaging.version import Version

from recipes.answers.json_text import WHITE_SPACE
from recipes.core.errors import UserError, first_line
from recipes.inference.grammar_trial import MAX_SECONDS, compiles_within_limits
from recipes.inference.schema_references import check_references, escaped_in_pointer

Schema = dict[str, Any]

MAX_SCHEMA_LENGTH = 200_000  # in characters, as JSON
MAX_DEPTH = 32  # of subschemas inside each other
MAX_PROPERTIES = 500  # of one object
MAX_ITEMS = 10_000  # the bounds on the lengths of all arrays together; each item becomes a rule of the grammar
_SMALL_RULE_LENGTH = 2000  # in characters. Up to here, and without a `$ref`, llguidance's own limits suffice
_MAX_EXACT_NUMBER = 2**53  # llguidance holds the numbers of a schema as floats

_TYPES = ["object", "array", "string", "number", "boolean", "null"]

# The keywords that are enforced, by what their values are.
_MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_LISTS_OF_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SINGLE_SCHEMAS = {"items", "additionalItems", "additionalProperties"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_OTHER_VALUES = {"type", "enum", "const", "required", "pattern", "format", "multipleOf", "$ref"}
_ENFORCED = _MAPS_OF_SCHEMAS | _LISTS_OF_SCHEMAS | _SINGLE_SCHEMAS | _BOUNDS | _COUNTS | _OTHER_VALUES
# The keywords of any draft that limit a value and cannot be enforced. All remaining keywords only describe.
_UNSUPPORTED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"),
}
# A schema that has other keys and none of these allows any value, so it is most likely an example of a reply.
_MAIN_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_LIKENESS_OF_A_MISSPELLING = 0.85
_LONGEST_KEYWORD = 40
EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}}'
# The start of a date. llguidance's own pattern allows the year 0, and 29 February of any year, which Python refuses.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_REAL_DAY = f"^(?:{_YEAR}-(?:0[13-9]|1[0-2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"
_FORMATS_OF_ANY_STRING = ("password", "binary", "path")  # pydantic writes these


def json_rule(schema: Schema | bool) -> str:
    """Return the Lark expression that matches the JSON texts that fit a schema.

    Raise `UserError` for a schema that is not valid, not supported, too large, or that no value fits.
    """
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        text.encode()
    except RecursionError:
        raise UserError(f"the schema is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except ValueError as error:
        raise UserError(f"the schema is not valid JSON ({first_line(error)}).") from None
    if len(text) > MAX_SCHEMA_LENGTH:
        raise UserError(f"the schema has {len(text):,} characters, and the limit is {MAX_SCHEMA_LENGTH:,}. Shorten it.")
    return _compiled_rule(text)


def looks_like_a_schema(value: Any) -> bool:
    """Return whether a value is an object with a keyword that says what kind of value it stands for."""
    return isinstance(value, dict) and not _MAIN_KEYWORDS.isdisjoint(value)


def allows_unicode_escapes() -> bool:
    """Return whether a held reply may spell a character by its number. The llguidance that vLLM asks for forbids it."""
    return Version(importlib.metadata.version("llguidance")) >= Version("1.9")


@functools.lru_cache(maxsize=128)
def _compiled_rule(text: str) -> str:
    """Return the rule for a schema that is given as JSON, once llguidance has shown that it can compile the rule."""
    from llguidance import LLMatcher

    copier = _Copier(has_patterns='"patternProperties"' in text)
    try:
        schema = copier.copy(json.loads(text), "#", depth=0)
    except RecursionError:
        raise UserError(f"the schema is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    copier.check_references()
    if schema is False:
        raise UserError("no value fits the schema false.")
    if schema is True:
        schema = {}

    options: dict[str, Any] = {"whitespace_pattern": WHITE_SPACE}
    if allows_unicode_escapes():
        options["json_allow_general_unicode_escapes"] = True
    rule = "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)
    grammar = f"start: {rule}"
    could_be_costly = len(rule) > _SMALL_RULE_LENGTH or '"$ref"' in rule
    if could_be_costly and not compiles_within_limits(grammar):
        raise UserError(
            f"the schema is too complex: it takes over {MAX_SECONDS} s or too much memory to compile. Simplify it."
        )
    has_failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if has_failed or messages:
        raise UserError(f"the schema cannot be enforced: {_cause_in(messages[0])}")
    return rule


def _cause_in(message: str) -> str:
    """Return the cause that an error of llguidance names, without the grammar that it quotes."""
    cause = first_line(message).rpartition("failed to compile JSON schema: ")[2]
    if cause.startswith("regex parse error"):
        cause = "a pattern cannot be read: " + first_line(message.rpartition("\nerror: ")[2])
    if cause.startswith("oneOf"):
        return "a value could fit several options of a oneOf. Use anyOf."
    return f"{cause[:300].rstrip('.:')}. Change or leave out that part."


class _Copier:
    """Checks one schema, and copies the keywords that limit a value. A place is a JSON pointer, as in `$ref`."""

    def __init__(self, *, has_patterns: bool) -> None:
        self._has_patterns = has_patterns  # whether the schema uses patternProperties anywhere
        self._copies: dict[str, Schema | bool] = {}  # of each subschema, by its place
        self._references: dict[str, str] = {}  # the place that each `$ref` points to, by the place that has it
        self._has_inner_id = False
        self._item_count = 0

    def copy(self, schema: Any, place: str, depth: int) -> Schema | bool:
        """Return the checked copy of the subschema at `place`."""
        if isinstance(schema, bool):
            self._copies[place] = schema
            return schema
        if not isinstance(schema, dict):
            raise UserError(f'the schema at {place} must be an object, such as {{"type": "string"}}.')
        if depth > MAX_DEPTH:
            raise UserError(f"the schema is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if depth and "$id" in schema:
            self._has_inner_id = True

        copy = {}
        for keyword, value in schema.items():
            if _is_enforced(keyword, value, place):
                copy[keyword] = self._copy_value(keyword, value, f"{place}/{keyword}", depth + 1)
        if "$ref" in copy:
            self._references[place] = unquote(copy["$ref"])
        self._check_sizes(copy, place)
        if copy.get("format") in ("date", "date-time"):
            copy.setdefault("pattern", _REAL_DAY)
        if "oneOf" in copy:
            copy["oneOf"] = [_told_apart(option, schema.get("discriminator")) for option in copy["oneOf"]]
        if copy.get("properties") and copy.get("additionalProperties", True) is True and not self._has_patterns:
            # llguidance lets an additional key repeat a listed one in \u escapes, with any value. A pattern cannot.
            copy |= {"patternProperties": {"": True}, "additionalProperties": False}
        self._copies[place] = copy
        return copy

    def check_references(self) -> None:
        """Refuse the `$ref`s that were met while copying, if they cannot be followed."""
        if not self._references:
            return
        if self._has_inner_id:
            raise UserError("the schema has both $ref and a $id below its top, which is not supported. Remove the $id.")
        check_references(self._copies, self._references)

    def _copy_value(self, keyword: str, value: Any, place: str, depth: int) -> Any:
        """Return the checked copy of a keyword's value."""
        is_list_of_items = keyword == "items" and isinstance(value, list)  # as drafts before 2020 write prefixItems
        if keyword in _MAPS_OF_SCHEMAS:
            _expect(isinstance(value, dict), place, "an object")
            return {key: self.copy(inner, f"{place}/{escaped_in_pointer(key)}", depth) for key, inner in value.items()}
        if keyword in _LISTS_OF_SCHEMAS or is_list_of_items:
            _expect(isinstance(value, list), place, "a list")
            return [self.copy(inner, f"{place}/{index}", depth) for index, inner in enumerate(value)]
        if keyword in _SINGLE_SCHEMAS:
            return self.copy(value, place, depth)
        return _checked_value(keyword, value, place)

    def _check_sizes(self, schema: Schema, place: str) -> None:
        """Refuse a subschema whose grammar would be too large, or whose counts the grammar cannot keep."""
        keys = {*schema.get("properties", ()), *schema.get("required", ())}
        if len(keys) > MAX_PROPERTIES:
            raise UserError(f"the object at {place} has {len(keys):,} properties, and the limit is {MAX_PROPERTIES}.")
        self._item_count += max(schema.get("minItems", 0), schema.get("maxItems", 0))
        if self._item_count > MAX_ITEMS:
            raise UserError(
                f"the schema's minItems and maxItems add up to more than {MAX_ITEMS:,}. Lower those at {place}."
            )
        if schema.get("minProperties", 0) > max(1, len(schema.get("required", ()))):  # a reply could repeat a key
            raise UserError(f"minProperties above 1 is not supported, at {place}. List the keys under required.")
        if "prefixItems" in schema and ("additionalItems" in schema or isinstance(schema.get("items"), list)):
            raise UserError(f"the schema at {place} mixes two drafts. Give prefixItems, and one schema as items.")


def _is_enforced(keyword: str, value: Any, place: str) -> bool:
    """Return whether a keyword limits a value. Refuse one that would, but is not supported or is misspelt."""
    if keyword == "format" and value in _FORMATS_OF_ANY_STRING:
        return False
    if keyword in _ENFORCED:
        return True
    if keyword == "uniqueItems" and value is False:
        return False
    if keyword in _UNSUPPORTED:
        raise UserError(f"the schema's keyword {keyword} is not supported, at {place}. Leave it out.")

    close = difflib.get_close_matches(keyword[:_LONGEST_KEYWORD], _ENFORCED, n=1, cutoff=_LIKENESS_OF_A_MISSPELLING)
    meant = close[0] if close else _KEYWORD_BY_LETTERS.get(_letters_of(keyword))
    if meant:
        raise UserError(f"{keyword} is no keyword of JSON Schema, at {place}. Did you mean {meant}?")
    return False


def _letters_of(keyword: str) -> str:
    """Return what a keyword has in common with its usual misspellings: another case, underscores, swapped letters."""
    return "".join(sorted(filter(str.isalpha, keyword.lower())))


_KEYWORD_BY_LETTERS = {_letters_of(keyword): keyword for keyword in _ENFORCED}


def _checked_value(keyword: str, value: Any, place: str) -> Any:
    """Return the value of a keyword that has no subschemas. A bound beyond the exact numbers is drawn in to them."""
    if keyword == "$ref":
        _expect(isinstance(value, str), place, "a string")
        if not value.startswith("#"):
            raise UserError(f"{place} points outside the schema, and nothing is fetched. Copy its target into $defs.")
    elif keyword == "required":
        _expect(isinstance(value, list) and all(isinstance(key, str) for key in value), place, "a list of keys")
    elif keyword in _COUNTS:
        _expect(type(value) is int and value >= 0, place, "a whole number from 0 up")
    elif keyword in _BOUNDS and _has_inexact_number(value) and isinstance(value, int | float):
        is_upper_bound = keyword.lower().endswith("maximum")
        _expect(is_upper_bound == (value > 0), place, "within ±2^53")
        return max(-_MAX_EXACT_NUMBER, min(value, _MAX_EXACT_NUMBER))
    _expect(not _has_inexact_number(value), place, "within ±2^53")
    return value


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_inexact_number, value.values()))
    if isinstance(value, list):
        return any(map(_has_inexact_number, value))
    return isinstance(value, int | float) and abs(value) > _MAX_EXACT_NUMBER


def _told_apart(option: Schema | bool, discriminator: Any) -> Schema | bool:
    """Return an option of a `oneOf` in a form in which llguidance can prove that it overlaps no other option.

    llguidance looks behind a `$ref` only if a keyword comes before it. pydantic names the key that tells its options
    apart as `discriminator`, but does not require that key if it has a default.
    """
    if isinstance(option, bool) or list(option) != ["$ref"]:
        return option
    if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
        return {"type": "object", "required": [discriminator["propertyName"]], **option}
    return {"type": _TYPES, **option}


def _expect(is_right: bool, place: str, expected: str) -> None:
    if not is_right:
        raise UserError(f"in the schema, {place} must be {expected}.")
