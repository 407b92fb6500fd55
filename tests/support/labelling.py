"""A tokenizer with a template, and what the labeller makes of examples under it."""

import functools
import itertools
import tempfile

from recipes.config.compose import compose
from recipes.core.run import NO_LOSS, BaseModel
from recipes.data.examples import Pair, TextPair
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.data.tokenize.labels import Labeller
from recipes.data.tokenize.tokenizer import load_vocabulary
from tests.support.tiny import CHATML, make_tokenizer

CONTROLS = [
    *("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>", "<end_of_turn>", "<|end|>"),
    *("<think>", "</think>"),
]


_composed = functools.cache(compose)


class Bench:
    def __init__(self, *overrides, template=CHATML, max_length=9999, adds_bos=False):
        self.config, self.remarks = _composed("sft", overrides), []
        with tempfile.TemporaryDirectory() as folder:
            make_tokenizer(template, CONTROLS, adds_bos).save_pretrained(folder)
            model = BaseModel(folder, None, "")
            self.vocabulary = load_vocabulary(self.config.model, model)
        self.tokenizer, self.labeller = self.vocabulary.tokenizer, Labeller(self.vocabulary, model, max_length)

    def sequences(self, example):
        kind = PAIRS if isinstance(example, Pair | TextPair) else COMPLETIONS
        return self.labeller.tokenize(kind, example, self.config.dataset, self.remarks).sequences

    def trained(self, example):
        """For each sequence, the text of each run of tokens with loss."""
        runs = (itertools.groupby(sequence["labels"], NO_LOSS.__ne__) for sequence in self.sequences(example))
        return [[self.tokenizer.decode(list(ids)) for has_loss, ids in spans if has_loss] for spans in runs]

    def texts(self, example):
        return [self.tokenizer.decode(sequence["input_ids"]) for sequence in self.sequences(example)]

    def prompts_and_replies(self, example):
        found = []
        for sequence in self.sequences(example):
            at = 0
            for has_loss, run in itertools.groupby(sequence["labels"], NO_LOSS.__ne__):
                ids = list(run)
                found += [tuple(self.tokenizer.batch_decode([sequence["input_ids"][:at], ids]))] if has_loss else []
                at += len(ids)
        return found
