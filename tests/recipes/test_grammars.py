"""What a constraint lets a reply be, token by token, and which schemas are refused."""

import enum
import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import llguidance
import pydantic
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from recipes.answers.thoughts import Preamble, preamble_after, split_thought
from recipes.core.errors import RunError, UserError
from recipes.inference.constraints import OneOfReplies
from recipes.inference.grammars import Grammars
from recipes.inference.schemas import json_rule
from tests.support.grammars import accepts, record, tiny_grammars
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.quick
NUMBER, STRING = {"type": "number"}, {"type": "string"}
ORDER = record(größe={"enum": ["groß", "小", "😀"]}, note=STRING, parts={"type": "array", "items": record(n=NUMBER)})
AN_ORDER = {"größe": "😀", "note": 'é \\ "中" \\u00df\n', "parts": [{"n": 1}, {"n": -2.5e-7}]}


@functools.cache
def sentencepiece(*, has_bytes):
    pieces = [
        "<unk>",
        "</s>",
        "<|im_start|>",
        "▁",
        '{"',
        '▁"',
        '":',
        '"\\',
        "\\u",
        "00",
        "é",
        *map(chr, range(33, 127)),
    ]
    steps = decoders.Metaspace()
    if has_bytes:
        pieces += [f"<0x{byte:02X}>" for byte in range(256)]
        steps = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=has_bytes))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = steps
    backend.add_special_tokens(pieces[:3])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    return tokenizer, Grammars(tokenizer, [tokenizer.eos_token_id])


@pytest.fixture(params=["byte-level", "sentencepiece"])
def vocabulary(request):
    return tiny_grammars() if request.param == "byte-level" else sentencepiece(has_bytes=True)


def random_reply(vocabulary, schema, seed):
    """Of a model that knows nothing, but for a liking for what closes or escapes. None if it does not end."""
    tokenizer, grammars = vocabulary
    constraint, generator = grammars.constraint(json_rule(schema), Preamble()), torch.Generator().manual_seed(seed)
    liked = [token for text, token in tokenizer.get_vocab().items() if set(text) & set('"]},\\')]
    ids = []
    while len(ids) < 400:
        scores = torch.zeros(len(tokenizer) + 40).index_fill(0, torch.tensor(liked), 3.0)
        constraint.restrict(scores)
        ids.append(int(torch.multinomial(scores.softmax(0), 1, generator=generator)))
        constraint.advance(ids[-1])
        assert ids[-1] < len(tokenizer)
        if ids[-1] == tokenizer.eos_token_id:
            assert not set(ids[:-1]) & set(tokenizer.added_tokens_decoder)
            return tokenizer.decode(ids[:-1])
    return None


class Colour(enum.Enum):
    RED = "rot"
    GREEN = "grün"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    colour: Colour = pydantic.Field(description="of its fur")


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    age: int = pydantic.Field(ge=0, le=2**63 - 1)


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    key: pydantic.SecretStr
    place: tuple[bool, bool]
    friend: "Owner | None" = None


@pytest.mark.parametrize(
    "schema",
    [
        ORDER,
        Owner.model_json_schema(),
        {"type": "object", "properties": {"é": {"const": 1}, "a\\": {"const": 2}}},
        {"type": "string", "pattern": "^[é中]{2}x$"},
        {"type": "array", "items": {"type": "integer", "minimum": -3, "exclusiveMaximum": 12}, "maxItems": 3},
        {"$schema": "http://json-schema.org/draft-04/schema#", "const": "a"},
        {"type": "string", "maxLength": 2, "x-guidance": {"whitespace_pattern": "x"}},
    ],
)
def test_every_reply_that_ends_fits_whatever_the_model_prefers(vocabulary, schema):
    replies = [random_reply(vocabulary, schema, seed) for seed in range(12)]
    ended = [reply for reply in replies if reply is not None]
    assert len(ended) >= 6
    for reply in ended:
        jsonschema.Draft202012Validator(schema).validate(json.loads(reply))


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}])
def test_each_usual_way_of_writing_json_is_allowed(vocabulary, style, ensure_ascii):
    text = json.dumps(AN_ORDER, ensure_ascii=ensure_ascii, **style)
    assert accepts(ORDER, text, vocabulary)
    assert accepts(ORDER, f"\n{text}\n", vocabulary)
    assert accepts(ORDER | {"required": [], "additionalProperties": True}, text, vocabulary)
    assert not accepts(ORDER, json.dumps(AN_ORDER | {"größe": "ö"}, ensure_ascii=ensure_ascii, **style), vocabulary)


def test_llguidance_alone_still_refuses_an_escaped_key():
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: {json_rule(record(é=NUMBER))}")
    assert matcher.validate_tokens(list('{"é'.encode())) == 4
    assert matcher.validate_tokens(list(b'{"\\u00e9')) == 2


def test_sentencepiece_without_byte_tokens_works():
    assert accepts(record(é=STRING), '{"é": "a b"}', sentencepiece(has_bytes=False))
    assert not accepts(record(é=STRING), '{"é": 1}', sentencepiece(has_bytes=False))


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\n "])
def test_white_space_is_bounded_everywhere(space):
    parts = ["{", '"a"', ":", "[", "1", ",", "2", "]", "}"]
    assert accepts({}, "".join(parts))
    for place in range(len(parts) + 1):
        assert not accepts({}, "".join([*parts[:place], space * 8, *parts[place:]]))


def test_an_additional_key_cannot_repeat_a_listed_one_in_escapes():
    schema = {"type": "object", "properties": {"a": NUMBER}}
    assert accepts(schema, '{"a": 1, "b": "x"}')
    assert not accepts(schema, '{"a": 1, "\\u0061": "x"}')


def test_a_stop_token_that_is_ordinary_text_cannot_end_a_string():
    tokenizer = make_tokenizer()
    stop = tokenizer.convert_tokens_to_ids("#")
    constraint = Grammars(tokenizer, [stop]).constraint(json_rule(STRING), Preamble())
    constraint.advance(tokenizer.convert_tokens_to_ids('"'))
    scores = torch.zeros(len(tokenizer))
    constraint.restrict(scores)
    assert scores[stop] == -torch.inf
    with pytest.raises(RunError, match="ended before"):
        constraint.advance(stop)


def test_a_token_outside_the_grammar_raises():
    tokenizer, grammars = tiny_grammars()
    with pytest.raises(RunError, match="could not be held"):
        grammars.constraint(json_rule(NUMBER), Preamble()).advance(tokenizer.convert_tokens_to_ids("x"))


@pytest.mark.parametrize("controls", [(), ("<think>", "</think>")])
@pytest.mark.parametrize(
    ("prompt", "template", "thinks", "allowed"),
    [
        ("", "", True, {""}),
        ("", "<think>", True, {"", "<think>\nso {\n</think>\n\n", "<think>\n\n</think>\n\n"}),
        ("", "<think>", False, {"", "<think>\n\n</think>\n\n"}),
        ("<think>\n", "<think>", True, {"so</think>"}),
        ("<think>\n\n</think>\n\n", "<think>", True, {""}),
    ],
)
def test_only_a_model_that_thinks_may_think_first(controls, prompt, template, thinks, allowed):
    preamble = preamble_after(prompt, template, thinks=thinks)
    openings = {"", "so</think>", "so"}
    if not preamble.is_open:
        openings |= {"<think>\nso {\n</think>\n\n", "<think>\n\n</think>\n\n"}
    fitting = {text for text in openings if accepts(NUMBER, text + "1", tiny_grammars(controls), preamble)}
    assert fitting == allowed
    assert not any(accepts(NUMBER, text + "one", tiny_grammars(controls), preamble) for text in openings)


def test_an_answer_of_gpt_oss_is_in_its_final_channel():
    vocabulary = tiny_grammars(("<|channel|>", "<|message|>", "<|end|>", "<|start|>"))
    thought, final = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
    preamble = preamble_after("<|start|>assistant", thought, thinks=True)
    assert accepts(NUMBER, f"{thought}so<|end|><|start|>assistant{final}1", vocabulary, preamble)
    assert accepts(NUMBER, f"{final}1", vocabulary, preamble)
    assert not accepts(NUMBER, "1", vocabulary, preamble)


def test_a_marker_inside_a_json_answer_marks_no_thought():
    answer = '{"tag": "</think> [THINK]"}'
    assert split_thought(answer) == ("", answer)
    assert split_thought(f"<think>so</think>\n{answer}") == ("so", answer)
    assert split_thought(f"so</think>{answer}", "<think>") == ("so", answer)


def test_threads_share_one_maker_of_constraints():
    reply = functools.partial(random_reply, tiny_grammars(), ORDER)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(8))) == list(map(reply, range(8)))


def test_one_of_several_replies_is_followed_to_its_end():
    replies, found = [[4, 5, 1], [4, 1], [6, 1]], set()
    for seed in range(20):
        constraint, ids = OneOfReplies(replies), []
        while ids[-1:] != [1]:
            scores = torch.zeros(8)
            constraint.restrict(scores)
            ids.append(random.Random(f"{seed}{ids}").choice(scores.isfinite().nonzero()[:, 0].tolist()))
            constraint.advance(ids[-1])
        found.add(tuple(ids))
    assert found == set(map(tuple, replies))


def chain_of_references(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {}}}


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), NUMBER)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"not": NUMBER}), "not is not supported, at #/properties/a"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": NUMBER}, "contains is not supported"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems is not supported"),
        ({"type": "string", "max_length": 3}, "Did you mean maxLength"),
        ({"type": "string", "format": "iban"}, "format: iban"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "text"}, "type: text"),
        ({"oneOf": [NUMBER, {"type": "integer"}]}, "Use anyOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"prefixItems": [NUMBER], "additionalItems": False}, "two drafts"),
        ({"$ref": "other.json"}, "outside the schema"),
        ({"$ref": "#/const", "const": {}}, "no subschema"),
        (record(next={"$ref": "#"}), "requires itself"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum .3. is greater"),
        (False, "no value fits"),
        ({"const": 2**53 + 1}, "2.53"),
        ({"minimum": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"properties": []}, "must be an object"),
        ({"required": True}, "list of keys"),
        (nested(33), "32 levels"),
        (nested(5000), "32 levels"),
        (chain_of_references(5000, lambda following: following), "too complex"),
        (
            chain_of_references(
                30, lambda following: record(b=following | {"type": "object"}, c=following | {"type": "object"})
            ),
            "too complex",
        ),
        ({"maxItems": 10**9}, "10,000"),
        (record(**{f"k{n}": NUMBER for n in range(501)}), "501 properties"),
        ({"enum": list(range(10**5))}, "limit is 200,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(UserError, match=cause):
        json_rule(schema)


@pytest.mark.parametrize(("format_name", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_a_date_is_one_that_the_calendar_has(format_name, time):
    real = ["2024-02-29", "2000-02-29", "2023-02-28", "0001-01-01", "1999-12-31"]
    unreal = ["0000-01-01", "2023-02-29", "1900-02-29", "2024-02-30", "2024-04-31", "2024-13-01"]
    schema = {"type": "string", "format": format_name}
    assert [day for day in (*real, *unreal) if accepts(schema, f'"{day}{time}"')] == real
