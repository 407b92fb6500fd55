"""The option `schema=auto|FILE|false`, which says what JSON Schema a command's replies must fit."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError, first_line, missing_path
from recipes.data.rules_of_run import schema_of
from recipes.inference.schemas import (
    EXAMPLE,
    MAX_SCHEMA_LENGTH,
    Schema,
    allows_unicode_escapes,
    json_rule,
    looks_like_a_schema,
)
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.console import aside

_MAX_FILE_BYTES = 20 * MAX_SCHEMA_LENGTH  # leaves room for indentation and for wide encodings


def chosen_schema(option: str, run: FinishedRun) -> Schema | None:
    """Return the schema that the value of `schema=` stands for, or None for free replies.

    Raise `UserError` if the schema cannot be read or enforced. This needs no model.
    """
    if option.lower() == "false":
        return None
    if option.lower() == "auto":
        schema = _learnt_shape(run)
    else:
        schema = read_schema(option)
    if schema is None:
        return None

    try:
        json_rule(schema)
    except UserError as error:
        raise UserError(f"schema={option}: {error}") from None
    return schema


def _learnt_shape(run: FinishedRun) -> Schema | None:
    """Return the shape of the run's replies, unless holding replies to it could forbid what the model has learnt."""
    shape = schema_of(run)
    if shape is None or allows_unicode_escapes():
        return shape
    aside(
        "note: replies are not held to the JSON shape that the run learnt, since llguidance before 1.9 forbids "
        "escapes such as \\u00e9. Use an environment without vLLM, or give schema=FILE"
    )
    return None


def names_a_file(option: str) -> bool:
    """Return whether the value of `schema=` is a file, and not one of its two words."""
    return option.lower() not in ("auto", "false")


def read_schema(name: str) -> Schema:
    """Read a file that has a JSON Schema, either bare or wrapped as in a request to OpenAI's API."""
    if not name or name.lower() in ("true", "none") or name.lstrip().startswith("{"):
        raise UserError("schema= takes auto, false, or the path of a file that has a JSON Schema.")
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise UserError(missing_path("schema", name)) from None
    except (OSError, RuntimeError) as error:
        raise UserError(f"schema={name} cannot be read ({first_line(error)}). Name a JSON file.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise UserError(f"schema={name} is too large. A schema may have {MAX_SCHEMA_LENGTH:,} characters.")

    try:
        schema = _unwrapped(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise UserError(f"schema={name} is not JSON ({first_line(error)}). A schema looks like {EXAMPLE}.") from None
    if not looks_like_a_schema(schema):
        raise UserError(f"schema={name} has no JSON Schema. A schema looks like {EXAMPLE}.")
    return schema


def _unwrapped(content: Any) -> Any:
    """Return the schema inside a request, a `response_format` or its `json_schema`. Return anything else as it is."""
    for wrapper in ("response_format", "json_schema", "schema"):
        is_wrapped = isinstance(content, dict) and wrapper in content and "properties" not in content
        if is_wrapped:
            content = content[wrapper]
    if content == {"type": "json_object"}:
        return {"type": "object"}
    return content
