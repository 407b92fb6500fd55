"""The baselines that need no language model: the commonest answer, and TF-IDF with a linear model."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from recipes.answers.comparing import as_json
from recipes.evaluate.baselines.examples import Example, Frame
from recipes.evaluate.text_classifier import linear_model, tfidf_features

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_LABELS = 1000  # the linear model has weights for each


class NoBaseline(Exception):
    """A baseline cannot be had for these rows. The message says why."""


def commonest_answer(examples: Sequence[Example]) -> str:
    """Return the commonest answer. If all are JSON objects, it has the commonest value of each usual key."""
    parsed = [as_json(example.answer) for example in examples]
    objects = [value for value in parsed if isinstance(value, dict)]
    if len(objects) < len(examples):
        return Counter(sorted(example.answer for example in examples)).most_common(1)[0][0]

    values_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for one in objects:
        for key, value in one.items():
            values_by_key[key][json.dumps(value)] += 1

    answer = {}
    for key, values in values_by_key.items():
        if 2 * values.total() >= len(objects):
            answer[key] = json.loads(values.most_common(1)[0][0])
    return json.dumps(answer)


def tfidf_answers(
    examples: Sequence[Example], prompts: Sequence[Sequence[int]], tokenizer: PreTrainedTokenizerBase
) -> list[str]:
    """Fit the classifier to the examples, and return its label for each prompt. It reads only the user's own words."""
    labels = [example.answer for example in examples]
    label_count = len(set(labels))
    if label_count < 2:
        raise NoBaseline("the training rows have one label")
    if label_count > _MOST_LABELS or 2 * label_count > len(labels):
        raise NoBaseline(f"the {len(labels):,} training rows have {label_count:,} labels")

    frame = Frame.shared_by([example.prompt for example in examples])
    features = tfidf_features()
    try:
        known = features.fit_transform([frame.message_in(example.prompt, tokenizer) for example in examples])
    except ValueError:  # the vocabulary is empty
        raise NoBaseline("the training rows' prompts have no words") from None
    asked = features.transform([frame.message_in(prompt, tokenizer) for prompt in prompts])
    return linear_model().fit(known, labels).predict(asked).tolist()
