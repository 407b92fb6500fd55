"""Sets a run beside its base model, or beside a rival."""

from __future__ import annotations

import functools
import gc
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from recipes.compat.library_fields import field_defaults
from recipes.config.compose import compose
from recipes.core.margins import NO_GAIN, is_near_zero
from recipes.core.rows import Scored
from recipes.core.run import BaseModel, Recipe
from recipes.data.for_scoring import ScoredRows
from recipes.evaluate.baseline import Baseline
from recipes.evaluate.examination import EvaluationOptions, Reader, Results, Workload, examine
from recipes.evaluate.harness import compare_tasks
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.evaluate.measures import FROM_CHANCE, compare_scores, recipe_figures
from recipes.evaluate.objectives import compare_rewards, rewards_to_give, teachers_anchors
from recipes.evaluate.questions import Question, different_questions, spread
from recipes.evaluate.replies import Marks, mark
from recipes.evaluate.tasks.findings import Answered, hits
from recipes.images.locator import pictured
from recipes.inference.generation import Reply
from recipes.inference.models import Models
from recipes.methods.rewards.calling import Attempt, attempt_of
from recipes.run_folder.finished_run import FinishedRun

_FEW_ROWS = 20
_RANKED_BY = ("reward_margin", "good_reward", "bad_reward")
_TIES = "before DPO every pair is a tie, so the change in reward accuracy is counted from chance, 50%"


def compare(
    run: FinishedRun,
    recipe: Recipe,
    models: Models,
    data: ScoredRows,
    asking: EvaluationOptions,
    rival: Baseline | None,
) -> dict[str, Any]:
    ours = theirs = Reader(run, models, list(map(data.kind.sequences, data.rows)))
    if rival and isinstance(rival.source, FinishedRun):
        rows = list(map(data.kind.sequences, rival.own_rows or data.rows))
        theirs = Reader(rival.source, models.of_run(rival.source), rows)
    notes = list[str]()
    taught = list(filter(data.kind.shows_a_good_reply, data.rows)) * (not (rival and rival.own_rows))
    of_teacher = teachers_anchors(run, models, taught, notes)
    gc.collect()
    # Of rows with one prompt, a good one gives the reference.
    good_first = sorted(range(len(data.rows)), key=lambda at: not data.kind.shows_a_good_reply(data.rows[at]))
    possible = different_questions([ours.turns[at] for at in good_first], ours.is_call)
    questions = spread(sorted(possible, key=lambda one: one.row), asking.prompts)
    work, their_work = (
        replace(reader.workload(questions, asking), taught=taught * bool(of_teacher), of_teacher=of_teacher)
        for reader in (ours, theirs)
    )
    base, tuned, references = _examined(ours, work, theirs, their_work, rival)

    marks, samples = _marked(data, questions, (theirs, ours), (base, tuned), asking)
    metrics = dict[str, Comparison]()
    if of_teacher:
        tokens = Sample([tuple(data.kind.prompt(row)) for row in taught], [len(anchor.ids) for anchor in of_teacher])
        metrics["teacher_kl"] = tokens.numbers("KL from the teacher", base.from_teacher, tuned.from_teacher, better=-1)
    if data.kind is recipe.rows and (rewards := rewards_to_give(run, notes)):
        attempts = [_attempts(data, questions, *side) for side in ((theirs, base), (ours, tuned))]
        metrics |= compare_rewards(rewards, attempts, marks.errors, notes)
    of_recipe = _of_the_recipe(run, recipe, data, zip((base.scores, tuned.scores), references, strict=True))
    metrics |= compare_scores(data.kind, data.rows, base.scores, tuned.scores, of_recipe)
    if _has_no_margin(run, of_recipe):
        notes.append(NO_GAIN)
        for name in metrics.keys() & {"reward_accuracy", "ranking_accuracy", "reward_margin"}:
            metrics[name] = replace(metrics[name], verdict="within noise")
    metrics |= marks.metrics
    if not work.answers_freely:
        marks.not_shown.append("replies_ended")
    if ours.general and len(theirs.general) == len(ours.general):
        metrics["drift"] = _compared_drift(ours, base, tuned)
    metrics |= compare_tasks(base.tasks, tuned.tasks)
    return {
        "metrics": {name: asdict(comparison) for name, comparison in metrics.items()},
        "not_shown": marks.not_shown,
        **marks.details,
        "samples": samples,
        "general_samples": _general_samples(ours, base, tuned),
        "errors": marks.errors,
        "notes": [*_notes(metrics, len(data.rows), work, len(possible), asking), *marks.notes, *notes],
    }


def _of_the_recipe(
    run: FinishedRun, recipe: Recipe, data: ScoredRows, sides: Iterable[tuple[list[Scored], list[Scored]]]
) -> list[list[Mapping[str, float]]]:
    """From each model's scores and its reference's."""
    if not (recipe.score and data.kind is recipe.rows):
        return []
    settings = dict(run.record.train_settings) or compose(recipe, names_data=True).trainer_settings
    score = functools.partial(recipe.score, field_defaults(recipe.config_class) | settings)
    return [recipe_figures(scores, of_reference, len(data.rows), score) for scores, of_reference in sides]


def _has_no_margin(run: FinishedRun, of_recipe: Sequence[Sequence[Mapping[str, float]]]) -> bool:
    """Whether the mean margin is near zero for both models, by the rule that the run's own verdict uses."""
    margins = list(map(_mean_margin, of_recipe))
    return bool(margins) and all(one is not None and is_near_zero(one, run.record.train_settings) for one in margins)


def _mean_margin(rows: Sequence[Mapping[str, float]]) -> float | None:
    """Of pairs, or else between good rows and bad ones."""
    margins, good, bad = ([row[name] for row in rows if name in row] for name in _RANKED_BY)
    if margins:
        return statistics.fmean(margins)
    if good and bad:
        return statistics.fmean(good) - statistics.fmean(bad)
    return None


def _marked(
    data: ScoredRows,
    questions: Sequence[Question],
    readers: tuple[Reader, Reader],
    results: tuple[Results, Results],
    asking: EvaluationOptions,
) -> tuple[Marks, list[dict[str, Any]]]:
    """The figures of the replies, and each with its prompt and its mark."""
    rows = list(zip(questions, *(side.replies for side in results), strict=True))
    is_good = [data.kind.shows_a_good_reply(data.rows[one.row]) for one in questions]
    answers = [
        Answered(data.origins[one.row], readers[1].text(one), one.reference.text, before.text, after.text)
        for one, before, after in rows
    ]
    whole = [at for at, one in enumerate(questions) if one.reference.has_ended and is_good[at]]
    classes = list(readers[1].responder.classes)
    marks = mark([answers[at] for at in whole], classes, [one.find_calls for one in readers], asking.metrics)
    if rows:
        ended = [(before.has_ended, after.has_ended) for _, before, after in rows]
        marks.metrics["replies_ended"] = hits("replies that end", ended)
    is_right = {whole[at]: one for at, one in marks.is_right.items()}
    return marks, [
        {"prompt": answers[at].prompt, **_texts(reference=one.reference, base=before, tuned=after)}
        | ({} if is_good[at] else {"reference": None})
        | {"origin": answers[at].origin, "is_right": is_right.get(at), "ended": after.has_ended}
        | ({"images": list(map(pictured, one.prompt.images))} if one.prompt.images else {})
        for at, (one, before, after) in enumerate(rows)
    ]


def _attempts(data: ScoredRows, questions: Sequence[Question], reader: Reader, results: Results) -> list[Attempt]:
    read = functools.partial(attempt_of, tokenizer=reader.models.tokens.tokenizer, stops=reader.run.stop_token_ids)
    each = zip(questions, results.replies, strict=True)
    return [read(data.rows[one.row], data.origins[one.row], list(reply.ids)) for one, reply in each]


def _examined(
    ours: Reader, work: Workload, theirs: Reader, their_work: Workload, rival: Baseline | None
) -> tuple[Results, Results, tuple[list[Scored], list[Scored]]]:
    """The other model's results, the tuned one's, and the scores of each one's reference. One is held at a time."""
    models = ours.models
    if rival is None:
        start = examine(models, "base", "base", work)
        return start, examine(models, "tuned", "tuned", work, start.anchors), (start.scores, start.scores)
    if isinstance(rival.source, BaseModel):
        other = examine(models.of_model(rival.source), "tuned", "other", work)
        gc.collect()
        start = examine(models, "base", "base", Workload(work.sequences, ()))
        return other, examine(models, "tuned", "tuned", work, other.anchors), (start.scores, start.scores)
    their_start = examine(
        theirs.models, "base", "other run's base", Workload(theirs.sequences * bool(rival.own_rows), theirs.general)
    )
    other = examine(theirs.models, "tuned", "other", their_work, their_start.anchors)
    theirs.models.unload()
    start = examine(models, "base", "base", Workload(work.sequences, work.general))
    return (
        other,
        examine(models, "tuned", "tuned", work, start.anchors),
        (their_start.scores or start.scores, start.scores),
    )


def _compared_drift(ours: Reader, base: Results, tuned: Results) -> Comparison:
    chats = Sample(range(len(ours.general)), [len(anchor.ids) for anchor in tuned.anchors])
    drift = chats.numbers("drift", base.drift, tuned.drift, better=-1)
    before, after = (side.through(lambda value: max(value, 0.0)) for side in (drift.base, drift.tuned))
    return replace(drift, base=before if any(base.drift) else Estimate(0.0), tuned=after)


def _general_samples(ours: Reader, base: Results, tuned: Results) -> list[dict[str, Any]]:
    """Those that changed most come first."""
    if not len(base.general_replies) == len(tuned.general_replies) == len(tuned.drift):
        return []
    each = zip(ours.general_questions, base.general_replies, tuned.general_replies, tuned.drift, strict=True)
    samples = [
        {"prompt": ours.text(one), **_texts(base=before, tuned=after), "drift": drift / one.reference_tokens}
        for one, before, after, drift in each
    ]
    return sorted(samples, key=lambda sample: (sample["base"] == sample["tuned"], -sample["drift"]))


def _texts(**replies: Reply) -> dict[str, Any]:
    return {name: reply.text + " [...]" * (not reply.has_ended) for name, reply in replies.items()}


def _notes(
    metrics: Mapping[str, Comparison], rows: int, work: Workload, possible: int, asking: EvaluationOptions
) -> Iterator[str]:
    yield from [_TIES] * any(metric.label == FROM_CHANCE for metric in metrics.values())
    yield from ["so few rows can show only a large change"] * (rows < _FEW_ROWS)
    asked = len(work.questions)
    if asked:
        some = f" of {possible:,} (generate=all asks every one)" * (asked < possible)
        how = f"greedy, of up to {work.max_new_tokens:,} tokens"
        if not work.answers_freely:
            how = "the likeliest of the run's labels (classes=false frees both models)"
        yield f"replies are {how}, to {asked:,} different prompts{some}"
    elif not possible:
        yield "no replies were generated, since these rows have loss on every token and so no prompt"
    cut = sum(not question.reference.has_ended for question in work.questions)
    if cut:
        yield f"matches leave out the references that dataset.max_length cut short: {cut:,} of them"
    if asking.metrics and cut == asked:
        yield "metric= had no reply to judge"
    if "drift" in metrics:
        yield f"drift is the KL divergence from the base, in nats a token, in {len(work.general)} chats on other things"
