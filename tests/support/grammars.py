"""Schemas, and a way to ask whether a constraint lets a text through."""

import functools

import torch

from recipes.answers.thoughts import Preamble
from recipes.inference.grammars import Grammars
from recipes.inference.schemas import json_rule
from tests.support.tiny import make_tokenizer


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@functools.cache
def tiny_grammars(controls=()):
    tokenizer = make_tokenizer(controls=controls)
    return tokenizer, Grammars(tokenizer, [tokenizer.eos_token_id])


def accepts(schema, text, vocabulary=None, preamble=None):
    """Whether a model that is held to the schema may write the text, in the tokens that it learnt, and then stop."""
    tokenizer, grammars = vocabulary or tiny_grammars()
    constraint = grammars.constraint(json_rule(schema), preamble or Preamble())
    for token in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]:
        scores = torch.zeros(len(tokenizer))
        constraint.restrict(scores)
        if scores[token] < 0:
            return False
        constraint.advance(token)
    return True
