"""Finds free replies that belong to another prompt, by the rare words that a reply shares with each prompt.

Nothing is learnt, so nothing can be memorised. Little overlap alone proves nothing: "4" answers "What is 2 + 2?".
A row is doubted if its reply matches another prompt, and its prompt another reply, far better than each other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from recipes.answers.words import WORD
from recipes.suspects.findings import CheckResult, Finding, quoted
from recipes.suspects.rows import DataRow
from recipes.suspects.texts import distinctive_parts, vectorized
from recipes.terminal.progress import report_progress

MISPLACED_REPLY = "misplaced reply"

_TEXTS_PER_WORD = 20  # among which a match is looked for. The limit keeps the search linear in the number of rows
_ROWS_AT_ONCE = 1000
# What chance alone would give is added to each similarity. A short reply matches by chance more easily.
_CHANCE_SIMILARITY = 0.03
_MORE_CHANCE_FOR_ONE_WORD = 0.15
_RATIO_TO_LIST = 3.0
_FEWEST_ROWS = 10
_MIN_AGREEMENT = 0.5


def find_misplaced_replies(rows: Sequence[DataRow]) -> CheckResult:
    """Return the rows whose prompt and reply each match something else far better than they match each other."""
    if len(rows) < _FEWEST_ROWS:
        note = f"misplaced replies were not looked for, as that takes {_FEWEST_ROWS} rows"
        return CheckResult(MISPLACED_REPLY, 0, [], notes=[note])

    prompts, replies = _word_vectors(rows)
    own = _similarities(prompts, replies)
    shuffled = numpy.random.default_rng(0).permutation(len(rows))
    agreement = float(numpy.mean(own > _similarities(prompts[shuffled], replies)))
    if agreement < _MIN_AGREEMENT:
        note = (
            f"misplaced replies cannot be told by their words here: only {agreement:.0%} of the replies share more "
            "with their own prompt than with a random one. That is usual for translations and short answers. "
            "Otherwise, check whether the whole column of replies has slipped"
        )
        return CheckResult(MISPLACED_REPLY, 0, [], agreement, [note])

    best_prompts = _best_other_matches(replies, prompts)
    best_replies = _best_other_matches(prompts, replies)
    word_counts = numpy.diff(replies.indptr).clip(min=1)
    chance = _CHANCE_SIMILARITY + _MORE_CHANCE_FOR_ONE_WORD / word_counts
    with_other_prompt = _similarities(prompts[best_prompts], replies) + chance
    with_other_reply = _similarities(prompts, replies[best_replies]) + chance
    doubts = numpy.sqrt(with_other_prompt * with_other_reply) / (own + chance) / _RATIO_TO_LIST

    findings = []
    for index in numpy.flatnonzero(doubts >= 1):
        row = rows[index]
        other = rows[best_prompts[index]]
        reason = (
            f"{MISPLACED_REPLY}: it has more in common with the prompt of {other.origin}, {quoted(other.texts.prompt)}"
        )

        # Another row's reply is suggested only if that row is a suspect too, and its reply matches this prompt best.
        donor = best_replies[index]
        is_mutual = doubts[donor] >= 1 and best_prompts[donor] == index
        suggestion = ""
        if is_mutual and row.texts.can_be_replaced and rows[donor].texts.can_be_replaced:
            suggestion = rows[donor].texts.reply
        findings.append(Finding(row, float(doubts[index]), reason, suggestion))
    return CheckResult(MISPLACED_REPLY, len(rows), findings, agreement)


def _word_vectors(rows: Sequence[DataRow]) -> tuple[Any, Any]:
    """Return TF-IDF vectors of unit length for the prompts and for the replies, with extra weight on rare words."""
    texts = distinctive_parts([row.texts.prompt for row in rows]) + distinctive_parts([row.texts.reply for row in rows])
    vectorizer = TfidfVectorizer(token_pattern=WORD, sublinear_tf=True)
    vectors = vectorized(vectorizer, texts)
    rarity = vectorizer.idf_ - 1  # scikit-learn adds 1, which would let "the" and "of" make a match
    vectors = normalize(vectors @ sparse.diags(rarity))
    return vectors[: len(rows)], vectors[len(rows) :]


def _similarities(these: Any, those: Any) -> NDArray[Any]:
    """Return the cosine of each vector with the one in the same row of the other matrix."""
    return numpy.asarray(these.multiply(those).sum(axis=1)).ravel()


def _best_other_matches(queries: Any, candidates: Any) -> NDArray[Any]:
    """Return for each query the other row with the most similar candidate, or its own row if no other shares a word."""
    index = _inverted_index(candidates)
    best = numpy.arange(queries.shape[0])
    for start in range(0, len(best), _ROWS_AT_ONCE):
        report_progress("comparing prompts and replies", start / len(best))
        similarities = queries[start : start + _ROWS_AT_ONCE] @ index
        for offset in range(similarities.shape[0]):
            entries = slice(*similarities.indptr[offset : offset + 2])
            matches = similarities.indices[entries]
            is_other = matches != start + offset
            if is_other.any():
                best[start + offset] = matches[is_other][similarities.data[entries][is_other].argmax()]
    return best


def _inverted_index(vectors: Any) -> Any:
    """Return the vectors transposed, keeping for each word only the texts in which it weighs most."""
    index = vectors.T.tocsr()
    for word in numpy.flatnonzero(numpy.diff(index.indptr) > _TEXTS_PER_WORD):
        weights = index.data[index.indptr[word] : index.indptr[word + 1]]
        weights[numpy.argsort(-weights, kind="stable")[_TEXTS_PER_WORD:]] = 0
    index.eliminate_zeros()
    return index
