"""Do an untuned model's replies fit their schemas, what does that cost, and how soon is a bad schema refused?

    python benchmarks/schemas.py [MODEL]

It samples replies to ten schemas, equally many to each and mixed in one batch, until 200 have ended by themselves.
The prompts do not show the schemas. jsonschema is the judge. Exits with 1 if a reply that ended does not fit.
"""

import functools
import json
import statistics
import sys
import time
from collections import Counter

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.answers.thoughts import Preamble
from recipes.core.errors import UserError
from recipes.inference.generation import generate
from recipes.inference.grammars import Grammars
from recipes.inference.schemas import json_rule

REPLIES, LIMIT, TEMPERATURE, COPIES = 200, 160, 0.7, 7
STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_of(items, **bounds):
    return {"type": "array", "items": items, **bounds}


SCHEMAS = {
    "a person": record(name=STRING, age=INTEGER, married=BOOLEAN),
    "a review": record(mood={"enum": ["good", "bad", "mixed"]}, stars=INTEGER | {"minimum": 1, "maximum": 5}),
    "an order": record(to=record(name=STRING, home=record(city=STRING)), items=list_of(record(sku=STRING, n=INTEGER))),
    "a German shirt": record(größe={"enum": ["groß", "klein", "übergroß"]}, stückzahl=INTEGER, käufer=STRING),
    "a Chinese city": record(名称=STRING, 天气={"enum": ["晴", "雨", "雪"]}, 位置=record(纬度={"type": "number"})),
    "a Russian post": record(автор={"type": ["string", "null"]}, реакции=list_of({"enum": ["👍", "🎉"]}, maxItems=3)),
    "a meeting": record(day=STRING | {"format": "date"}, room=STRING | {"pattern": "^[A-Z][0-9]{3}$"}),
    "a pet": record(pet={"anyOf": [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"})]}),
    "a folder": {
        "$defs": {"folder": record(name=STRING | {"maxLength": 20}, inside=list_of({"$ref": "#/$defs/folder"}))},
        "$ref": "#/$defs/folder",
    },
    "a film": {"type": "object", "properties": {"título": STRING, "año": INTEGER}, "required": ["título"]},
}
BAD_SCHEMAS = {
    "an unsupported keyword": record(tags=list_of(STRING, uniqueItems=True)),
    "a remote $ref": {"$ref": "other.json"},
    "no value fits": INTEGER | {"minimum": 3, "maximum": 2},
    "1,000 levels": functools.reduce(lambda inner, _: list_of(inner), range(1000), STRING),
    "3,000 patterns": {"patternProperties": {f"^a{n}b$": STRING for n in range(3000)}},
    "a billion items": list_of(STRING, maxItems=10**9),
    "4 MB": {"enum": [f"value {n}" for n in range(250_000)]},
    "2^30 combinations": {
        "allOf": [
            {"anyOf": [record(**{f"{key}{n}": STRING}) | {"additionalProperties": True} for key in "ab"]}
            for n in range(30)
        ]
    },
}


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def fits(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        print(f"  does not fit: {text!r}")
        return False
    return True


def refuse(schema):
    try:
        json_rule(schema)
    except UserError as error:
        return str(error)
    raise AssertionError("the schema was accepted")


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = [tokenizer.eos_token_id]
    grammars, seconds = timed(Grammars, tokenizer, [tokenizer.eos_token_id])
    print(f"{name} in fp32 on {torch.get_num_threads()} threads; llguidance reads its tokenizer in {seconds:.2f} s")

    def prompt_for(subject):
        chat = [{"role": "user", "content": f"Make up {subject}, as JSON."}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def ask(subjects, schemas, limit, temperature):
        constraints = [grammars.constraint(json_rule(schema), Preamble()) for schema in schemas]
        return generate(model, tokenizer, list(map(prompt_for, subjects)), limit, temperature, constraints=constraints)

    torch.manual_seed(0)
    subjects = list(SCHEMAS) * COPIES
    asked, ended, fitting = Counter(), Counter(), Counter()
    while ended.total() < REPLIES:
        replies = ask(subjects, [SCHEMAS[subject] for subject in subjects], LIMIT, TEMPERATURE)
        for subject, reply in zip(subjects, replies, strict=True):
            asked[subject] += 1
            if reply.has_ended:
                ended[subject] += 1
                fitting[subject] += fits(reply.text, SCHEMAS[subject])
        print(f"{ended.total()} of {asked.total()} ended within {LIMIT} tokens, and {fitting.total()} fit", flush=True)
    for subject in SCHEMAS:
        print(f"{subject}: {ended[subject]} of {asked[subject]} ended, and {fitting[subject]} fit")

    model.generation_config.min_new_tokens = 24  # the same work with and without a schema
    for count in (1, 16):
        for label, keys in (
            ("ASCII", ("name", "story", "size", "colour")),
            ("other", ("名称", "story", "größe", "año")),
        ):
            schema = record(**{key: STRING | {"minLength": 40} for key in keys})
            pairs = [
                [timed(ask, ["a film"] * count, held, 24, 0.0)[1] for held in ([], [schema] * count)] for _ in range(3)
            ]
            ratio = statistics.median(held / free for free, held in pairs)
            print(f"{count} at once, {label} keys: a token takes {ratio:.2f}x the time of a free one", flush=True)

    for label, schema in BAD_SCHEMAS.items():
        message, seconds = timed(refuse, schema)
        print(f"{label}: refused in {1000 * seconds:.0f} ms: {message}")
    return int(fitting != ended)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
