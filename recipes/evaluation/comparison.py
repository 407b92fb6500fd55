"""Runs both models over the rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recipes.compat.library_fields import field_defaults
from recipes.config.compose import compose
from recipes.core.run import Recipe
from recipes.data.for_scoring import ScoredRows
from recipes.evaluation.likelihood import score
from recipes.evaluation.measures import FROM_CHANCE, compare_scores
from recipes.evaluation.questions import Question, ask, compare_replies, enough_tokens, questions_in
from recipes.inference.generation import Reply
from recipes.inference.models import SIDES, Models
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress

_REPLIES_KEPT, _FEW_ROWS = 50, 20
_TIES = "before DPO every pair is a tie, so the change in reward accuracy is counted from chance, 50%"


@dataclass(frozen=True)
class Asking:
    prompts: int | None  # None is all
    max_new_tokens: int  # 0 goes by the references
    batch_size: int


def compare(run: FinishedRun, recipe: Recipe, models: Models, data: ScoredRows, asking: Asking) -> dict[str, Any]:
    tokenizer, rows, by_row = models.tokens.tokenizer, data.rows, list(map(data.kind.sequences, data.rows))
    possible = questions_in([sequences[0] for sequences in by_row], tokenizer, run.stop_token_ids)
    questions = _spread(possible, asking.prompts)
    limit = asking.max_new_tokens or (enough_tokens(questions) if questions else 0)
    limits = {"batch_size": asking.batch_size, "max_new_tokens": limit}
    scores, replies = {}, dict[str, list[Reply]]()
    for side in SIDES:
        report_progress(f"loading the {side} model")
        with models.using(side) as model:
            scores[side] = score(model, [sequence for sequences in by_row for sequence in sequences], side)
            replies[side] = ask(model, tokenizer, questions, side, max_positions=models.max_positions, **limits)

    settings = field_defaults(recipe.config_class) | (
        run.record["train"] or compose(recipe, names_data=True).trainer_settings
    )
    of_recipe = functools.partial(recipe.score, settings) if recipe.score and data.kind is recipe.rows else None
    metrics = dict(compare_scores(data.kind, rows, scores["base"], scores["tuned"], of_recipe))
    notes = [_TIES] * any(metric.label == FROM_CHANCE for metric in metrics.values())
    notes += ["so few rows can show only a large change"] * (len(rows) < _FEW_ROWS)
    if questions:
        metrics |= compare_replies(questions, replies)
        some = f" of {len(possible):,} (generate=all asks every one)" * (len(questions) < len(possible))
        notes.append(f"replies are greedy, of up to {limit:,} tokens, to {len(questions):,} different prompts{some}")
        if cut := sum(not question.reference.has_ended for question in questions):
            notes.append(f"matches leave out the references that dataset.max_length cut short: {cut:,} of them")
    elif not possible:
        notes.append("no replies were generated, since these rows have loss on every token and so no prompt")
    return {
        "metrics": {name: dataclasses.asdict(comparison) for name, comparison in metrics.items()},
        "samples": [_sample(index, one, replies, tokenizer) for index, one in enumerate(questions[:_REPLIES_KEPT])],
        "notes": notes,
    }


def _spread(questions: list[Question], count: int | None) -> list[Question]:
    """From all over a file, which may be sorted."""
    if count is None or count >= len(questions):
        return questions
    return [questions[index * len(questions) // count] for index in range(count)]


def _sample(index: int, question: Question, replies: Mapping[str, list[Reply]], tokenizer: Any) -> dict[str, str]:
    texts = {"reference": question.reference} | {side: replies[side][index] for side in SIDES}
    prompt = tokenizer.decode(list(question.prompt), clean_up_tokenization_spaces=False)
    return {"prompt": prompt} | {name: reply.text + " [...]" * (not reply.has_ended) for name, reply in texts.items()}
