"""Validates a chat request. Each of its fields is honoured, refused by name, or known to be harmless."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from recipes.core.errors import did_you_mean
from recipes.data.examples import Chat, with_read_images
from recipes.data.formats.chats import read_conversation, read_template_options
from recipes.data.formats.columns import Cells, Column
from recipes.data.formats.tools import read_tools
from recipes.images.sources import ImageReader
from recipes.inference.sampling import Sampling
from recipes.serve.errors import LONGEST_NAME_SHOWN, ApiError, bad_field, blaming

# They only label a request, or tune the billing and caching of OpenAI's own service. No reply depends on them.
HARMLESS_FIELDS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
)
# Each with what to do instead. The last three are those of vLLM and of transformers' server.
REFUSED_FIELDS = {
    "audio": "Leave it out.",
    "function_call": "Send tool_choice.",
    "functions": "Send tools.",
    "modalities": "Replies are text. Leave it out.",
    "moderation": "Leave it out.",
    "n": "Send one request for each reply.",
    "prediction": "Leave it out.",
    "reasoning_effort": "Set the chat template's own switch in chat_template_kwargs, such as enable_thinking.",
    "store": "Nothing is stored. Leave it out.",
    "verbosity": "Ask for the length in the prompt, or set max_tokens.",
    "web_search_options": "Leave it out.",
    "add_generation_prompt": "A reply always begins a new message. Leave it out.",
    "continue_final_message": "A reply always begins a new message. Leave it out.",
    "generation_config": "Send fields such as temperature.",
}
# The value of a refused field that asks for what happens anyway. It is accepted, as null is.
_VALUES_THAT_CHANGE_NOTHING = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "modalities": ["text"],
    "n": 1,
    "store": False,
}
_FUNCTION_KEYS = {"name", "description", "parameters", "strict"}
_MAX_MESSAGES = 4096
_MAX_TOOLS = 128

_Stop = Annotated[str, Field(min_length=1, max_length=200)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class _Part(BaseModel):
    """A part of a request that has only the fields named for it."""

    model_config = ConfigDict(extra="forbid")


class StreamOptions(_Part):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(_Part):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _FunctionName(_Part):
    name: str


class NamedTool(_Part):
    type: Literal["function"]
    function: _FunctionName


class ChatRequest(BaseModel):
    """The fields of a request to /v1/chat/completions that are honoured, by the names of OpenAI's API and vLLM's."""

    model_config = ConfigDict(extra="allow")  # `parse_request` judges the others

    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=_MAX_MESSAGES)
    chat_template_kwargs: dict[str, Any] | None = None

    tools: Annotated[list[dict[str, Any]], Field(max_length=_MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 both mean no limit
    top_p: _Share | None = None
    min_p: _Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[NonNegativeInt, _Bias], Field(max_length=1024)] | None = None

    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def chat(self) -> Chat:
        """Return the request's messages, tools and images as a `Chat`, read in the way that a training row is."""
        tools = None if self.tool_choice == "none" else self.tools
        row = {"messages": self.messages, "tools": tools, "chat_template_kwargs": self.chat_template_kwargs}
        columns = {
            "messages": Column("messages"),
            "tools": Column("tools"),
            "template_arguments": Column("chat_template_kwargs"),
        }
        cells = Cells(row, columns, [])
        # These two are read once on their own, so that an error names their field and not the messages.
        with blaming("tools"):
            read_tools(cells["tools"])
        with blaming("chat_template_kwargs"):
            read_template_options(cells)
        return with_read_images(read_conversation(cells), ImageReader(opens_files=False).read)

    def sampling(self) -> Sampling:
        """Return how the reply's tokens are chosen.

        Without a temperature the reply is greedy, as in `chat` and `predict`. But a filter such as `top_p` means
        nothing unless tokens are drawn, so with one the temperature defaults to 1, as at OpenAI.
        """
        top_k = max(self.top_k or 0, 0)
        top_p = 1.0 if self.top_p is None else self.top_p
        temperature = self.temperature
        if temperature is None:
            has_filter = top_k or top_p < 1 or self.min_p
            temperature = 1.0 if has_filter else 0.0

        return Sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=self.min_p or 0.0,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty or 1.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=self.logit_bias or {},
        )

    def schema_of_reply(self) -> dict[str, Any] | None:
        """Return the JSON Schema that `response_format` asks for, or None if it asks for none."""
        asked = self.response_format
        if asked is None or asked.type == "text":
            return None
        if asked.json_schema:
            return asked.json_schema.value
        return {"type": "object"}

    @property
    def forces_call(self) -> bool:
        """Whether the reply must call a tool."""
        return self.tool_choice not in (None, "auto", "none")

    @property
    def stop_strings(self) -> list[str]:
        """The texts before which the answer is to end."""
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    @property
    def likeliest_count(self) -> int | None:
        """How many of the likeliest tokens to report with each token, or None if no probabilities are asked for."""
        if not self.logprobs:
            return None
        return self.top_logprobs or 0


def parse_request(body: bytes) -> ChatRequest:
    """Return the request in a body of JSON. Raise an `ApiError` that names the first field that cannot be honoured."""
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise _invalid(error) from None

    for name, value in (request.model_extra or {}).items():
        _check_other_field(name, value)
    for number, tool in enumerate(request.tools or ()):
        _check_tool(f"tools.{number}", tool)
    _check_fields_agree(request)
    return request


def _invalid(error: ValidationError) -> ApiError:
    """Return the error for the first problem that pydantic found."""
    problem = error.errors(include_input=False)[0]
    if not problem["loc"]:
        return ApiError(400, "invalid_json", f"the body must be a JSON object. {problem['msg']}.")

    name, *inner = problem["loc"]
    if name == "tool_choice":
        named = '{"type": "function", "function": {"name": NAME}}'
        return bad_field("tool_choice", f"expected auto, none, required or {named}.")
    if name == "stop":
        return bad_field("stop", "expected a text of 1 to 200 characters, or a list of up to 16 such texts.")

    field = ".".join(str(part)[:LONGEST_NAME_SHOWN] for part in (name, *inner))
    if problem["type"] == "extra_forbidden":
        return bad_field(field, "there is no such field.", "unknown_parameter")
    if problem["type"] == "missing":
        return bad_field(field, "this field is required.", "missing_required_parameter")
    return bad_field(field, f"{problem['msg']}.")


def _check_other_field(name: str, value: Any) -> None:
    """Refuse a field that is not among those honoured, unless it is harmless or its value asks for nothing."""
    if name in HARMLESS_FIELDS:
        return
    if name not in REFUSED_FIELDS:
        name = name[:LONGEST_NAME_SHOWN]
        hint = did_you_mean(name, ChatRequest.model_fields) or " Leave it out."
        raise bad_field(name, f"there is no such field.{hint}", "unknown_parameter")
    if value not in (None, _VALUES_THAT_CHANGE_NOTHING.get(name)):
        raise bad_field(name, f"this server cannot honour it. {REFUSED_FIELDS[name]}", "unsupported_parameter")


def _check_tool(field: str, tool: dict[str, Any]) -> None:
    """Refuse a tool that is no function, or has a misplaced or misspelt key. Other keys reach the template."""
    if tool.get("type", "function") != "function":
        raise bad_field(f"{field}.type", "only a function can be a tool.", "unsupported_value")
    function = tool.get("function")
    if not isinstance(function, dict):
        return
    for key in tool:
        if key not in ("type", "function"):
            problem = "there is no such field. A tool has only type and function."
            raise bad_field(f"{field}.{key[:LONGEST_NAME_SHOWN]}", problem, "unknown_parameter")
    for key in function.keys() - _FUNCTION_KEYS:
        hint = did_you_mean(key[:LONGEST_NAME_SHOWN], _FUNCTION_KEYS)
        if hint:
            raise bad_field(f"{field}.function.{key}", f"there is no such field.{hint}", "unknown_parameter")


def _check_fields_agree(request: ChatRequest) -> None:
    """Refuse a field that would have no effect, given the rest of the request."""
    if request.top_logprobs and not request.logprobs:
        raise bad_field("top_logprobs", "it needs logprobs to be true.")
    if request.forces_call and not request.tools:
        raise bad_field("tool_choice", "it asks for a call, and the request has no tools.")

    asked = request.response_format
    if asked and (asked.type == "json_schema") != (asked.json_schema is not None):
        raise bad_field("response_format", 'a schema is sent as {"type": "json_schema", "json_schema": {"schema": …}}.')
    if request.stop_strings and request.schema_of_reply() is not None:
        raise bad_field("stop", "it could cut off the JSON that response_format asks for. Leave one of them out.")
