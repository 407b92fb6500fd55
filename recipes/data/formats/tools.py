"""Convert tools, calls and results from the ways that services write them to the form that chat templates take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipes.data.examples import Message, Tools
from recipes.data.formats.cells import Cell


def read_tools(cell: Cell) -> Tools:
    """Return the tool definitions in a cell as one flat list, or None if it has none."""
    tools: list[dict[str, Any]] = []
    for item in cell.items():
        item = item.decoded()
        nested_tools = item.at("tools", "function_declarations")
        if nested_tools.value is None:
            tools.append(_read_tool(item))
        else:
            tools += read_tools(nested_tools) or []
    return tools or None


def read_call(cell: Cell) -> dict[str, Any]:
    """Return a tool call as `{"type": "function", "function": {"name", "arguments"}}`, with its id if it has one."""
    cell = cell.decoded()
    function = cell
    if cell.at("function").value is not None:
        function = cell.at("function").decoded()
    name = function.at("name").text()
    if not name:
        raise cell.error("is a call without a name")

    arguments = function.at("arguments", "args", "input", "parameters")
    if cell.at("type").value == "custom_tool_call":  # such a call takes free text instead of JSON
        arguments = arguments.with_value({"input": arguments.text()})
    else:
        arguments = arguments.decoded()
    arguments.json()  # raises for a value that no template could write

    call = {"type": "function", "function": {"name": name, "arguments": arguments.value or {}}}
    call_id = cell.at("call_id", "id", "tool_use_id").text()
    if call_id:
        return {"id": call_id, **call}
    return call


def read_result(cell: Cell) -> Message:
    """Return a tool's result as a message with the role `tool`, and with its name and call id where they are given."""
    content = cell.at("content", "response", "output")
    parts = []
    if isinstance(content.value, list):
        parts = [part.at("text", "json") for part in content.items()]

    if parts and all(part.value is not None for part in parts):
        text = "".join(result_text(part) for part in parts)
    else:
        text = result_text(content)

    message = {"role": "tool", "content": text}
    name = cell.at("name").text()
    if name:
        message["name"] = name
    call_id = cell.at("tool_use_id", "call_id", "id").text()
    if call_id:
        message["tool_call_id"] = call_id
    return message


def result_text(cell: Cell) -> str:
    """Return a tool's result as text. Unlike `Cell.text`, this does not warn of JSON, in which tools often answer."""
    if isinstance(cell.value, Mapping | list):
        return cell.json()
    return cell.text()


def _read_tool(cell: Cell) -> dict[str, Any]:
    """Return one tool's definition as `{"type": "function", "function": schema}`, its inputs under `parameters`."""
    function = cell.at("function", "tool_spec")
    if function.value is None:
        function = cell
    if not function.at("name").text():
        raise cell.error("is not a tool with a name")
    function.json()  # raises for a value that no template could write

    schema = {key: value for key, value in function.value.items() if (key, value) != ("type", "function")}
    input_schema = schema.pop("input_schema", None) or schema.pop("inputSchema", None)
    if isinstance(input_schema, Mapping):
        schema["parameters"] = input_schema.get("json", input_schema)
    elif input_schema is not None:
        schema["parameters"] = input_schema

    if isinstance(schema.get("parameters"), str):  # Arrow needs JSON text where tools differ in their parameters
        schema["parameters"] = function.with_value(schema["parameters"], ".parameters").decoded().value or {}
    return {"type": "function", "function": schema}
