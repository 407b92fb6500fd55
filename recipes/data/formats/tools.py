"""Tools, calls and results as the services write them, turned into the form that chat templates take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipes.data.examples import Message, Tools
from recipes.data.formats.cells import Cell


def as_tools(cell: Cell) -> Tools:
    tools: list[dict[str, Any]] = []
    for item in cell.items():
        item = item.decoded()
        if (several := item.at("tools", "function_declarations")).value is not None:
            tools += as_tools(several) or []
        else:
            tools.append(_tool(item))
    return tools or None


def as_call(cell: Cell) -> dict[str, Any]:
    cell = cell.decoded()
    function = cell if cell.at("function").value is None else cell.at("function").decoded()
    if not (name := function.at("name").text()):
        raise cell.broken("is a call without a name")
    arguments = function.at("arguments", "args", "input", "parameters")
    is_free_text = cell.at("type").value == "custom_tool_call"
    arguments = arguments.holding({"input": arguments.text()}) if is_free_text else arguments.decoded()
    arguments.json()  # refuses what no template could write
    identity = cell.at("call_id", "id", "tool_use_id").text()
    call = {"type": "function", "function": {"name": name, "arguments": arguments.value or {}}}
    return {"id": identity, **call} if identity else call


def as_result(cell: Cell) -> Message:
    content = cell.at("content", "response", "output")
    parts = content.items() if isinstance(content.value, list) else []
    if parts and all(part.at("text", "json").value is not None for part in parts):
        text = "".join(result_text(part.at("text", "json")) for part in parts)
    else:
        text = result_text(content)
    known = {
        "name": cell.at("name").text(),
        "tool_call_id": cell.at("tool_use_id", "call_id", "id").text(),
    }
    return {"role": "tool", "content": text} | {key: value for key, value in known.items() if value}


def result_text(cell: Cell) -> str:
    """A tool may well answer in JSON, so that is worth no remark."""
    return cell.json() if isinstance(cell.value, Mapping | list) else cell.text()


def _tool(cell: Cell) -> dict[str, Any]:
    function = cell if cell.at("function", "tool_spec").value is None else cell.at("function", "tool_spec")
    if not function.at("name").text():
        raise cell.broken("is not a tool with a name")
    function.json()
    schema = {key: value for key, value in function.value.items() if (key, value) != ("type", "function")}
    if (parameters := schema.pop("input_schema", None) or schema.pop("inputSchema", None)) is not None:
        schema["parameters"] = parameters.get("json", parameters) if isinstance(parameters, Mapping) else parameters
    if isinstance(schema.get("parameters"), str):  # as Arrow needs, where tools differ in their parameters
        schema["parameters"] = function.holding(schema["parameters"], ".parameters").decoded().value or {}
    return {"type": "function", "function": schema}
