"""Compares a run's model with its base model, or with the baseline that `against=` names."""

from __future__ import annotations

import functools
import gc
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from recipes.compat.library_fields import field_defaults
from recipes.config.compose import compose
from recipes.core.margins import NO_GAIN
from recipes.core.rows import Scored
from recipes.core.run import BaseModel, Recipe
from recipes.data.for_scoring import ScoredRows
from recipes.evaluate.baseline import Baseline
from recipes.evaluate.harness import compare_tasks
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.evaluate.measures import FROM_CHANCE, RecipeFigures, compare_scores, figures_by_row
from recipes.evaluate.questions import Question, distinct_questions, evenly_spaced
from recipes.evaluate.replies import Grades, grade_replies
from recipes.evaluate.runner import EvaluationOptions, ModelInputs, ModelResults, RunInputs, run_model
from recipes.evaluate.tasks.findings import Answered, compare_hits
from recipes.images.locator import image_for_report
from recipes.inference.generation import Reply
from recipes.inference.models import Models
from recipes.methods.evaluator import EvaluatedRows, Evaluator, ModelOutput
from recipes.run_folder.finished_run import FinishedRun

_FEW_ROWS = 20
_FIGURES_OF_THE_MARGIN = ("reward_accuracy", "ranking_accuracy", "reward_margin")
_TIES = "before DPO every pair is a tie, so the change in reward accuracy is counted from chance, 50%"


@dataclass(frozen=True)
class _ComparedModel:
    """One of the two models, after it has been run."""

    inputs: RunInputs
    results: ModelResults
    reference_scores: list[Scored]  # by the model that its run began from, against which preferences are measured


def compare(
    run: FinishedRun,
    recipe: Recipe,
    models: Models,
    data: ScoredRows,
    options: EvaluationOptions,
    baseline: Baseline | None,
) -> dict[str, Any]:
    """Run both models on the rows, and return the measured part of the command's JSON: figures, samples and notes."""
    ours = RunInputs(run, models, [data.kind.sequences(row) for row in data.rows])
    theirs = _inputs_of_baseline(baseline, ours, data)
    evaluated_rows = EvaluatedRows(
        rows=data.rows,
        origins=data.origins,
        kind=data.kind,
        are_of_the_recipes_kind=data.kind is recipe.rows,
        are_shared=not (baseline and baseline.own_rows),
    )
    for evaluator in options.evaluators:
        evaluator.prepare(models, evaluated_rows)
    gc.collect()  # of any model that an evaluator loaded

    possible_questions = _possible_questions(ours, data)
    questions = evenly_spaced(possible_questions, options.prompt_count)
    schema = ours.schema_for(questions, options)
    our_inputs = ours.for_model(questions, options, schema)
    their_inputs = theirs.for_model(questions, options, schema)
    base, tuned = _run_both_models(baseline, ours, our_inputs, theirs, their_inputs)

    grades, samples = _grade(data, questions, base, tuned, options)
    grades.not_shown += _figures_decided_by_constraint(our_inputs, grades)
    notes = list(grades.notes)
    if schema is not None and options.schema_is_given and not ours.references_fit(questions, schema):
        notes.append("many references do not fit the schema, so a reply that is held to it cannot match them")
    errors = list(grades.errors)

    metrics: dict[str, Comparison] = {}
    for evaluator in options.evaluators:
        metrics |= _compare_by_evaluator(evaluator, evaluated_rows, questions, base, tuned)
        notes += evaluator.notes
        errors += evaluator.errors

    recipe_figures = _recipe_figures(run, recipe, data, base, tuned)
    metrics |= compare_scores(data.kind, data.rows, base.results.scores, tuned.results.scores, recipe_figures)
    if recipe_figures and recipe_figures.have_no_margin(run.record.train_settings):
        notes.append(NO_GAIN)
        for name in metrics.keys() & _FIGURES_OF_THE_MARGIN:
            metrics[name] = replace(metrics[name], verdict="within noise")

    metrics |= grades.metrics
    if ours.general_chats and len(theirs.general_chats) == len(ours.general_chats):
        metrics["drift"] = _compare_drift(len(ours.general_chats), base.results, tuned.results)
    metrics |= compare_tasks(base.results.task_scores, tuned.results.task_scores)

    return {
        "metrics": {name: asdict(comparison) for name, comparison in metrics.items()},
        "not_shown": grades.not_shown,
        "schema": schema,
        **grades.details,
        "samples": samples,
        "general_samples": _general_samples(ours, base.results, tuned.results),
        "errors": errors,
        "notes": [*_notes_on_method(metrics, len(data.rows), our_inputs, len(possible_questions), options), *notes],
    }


def _figures_decided_by_constraint(inputs: ModelInputs, grades: Grades) -> list[str]:
    """Return the figures that say nothing of a model, because its replies were held to labels or to a schema."""
    if inputs.answers_freely:
        return []
    if inputs.schema is None:
        return ["replies_ended"]
    if "json_valid" in grades.metrics:
        return ["json_valid"]
    return []


def _inputs_of_baseline(baseline: Baseline | None, ours: RunInputs, data: ScoredRows) -> RunInputs:
    """Return the rows as the other model reads them. Unless it is another run's, it reads them as the run does."""
    if baseline is None or isinstance(baseline.source, BaseModel):
        return ours
    rows = baseline.own_rows or data.rows
    sequences_by_row = [data.kind.sequences(row) for row in rows]
    return RunInputs(baseline.source, ours.models.for_run(baseline.source), sequences_by_row)


def _possible_questions(inputs: RunInputs, data: ScoredRows) -> list[Question]:
    """Return a question for each different prompt, in the rows' order. A good reply is preferred as its reference."""
    with_good_reply = []
    others = []
    for row, questions in zip(data.rows, inputs.questions_by_row, strict=True):
        if data.kind.shows_a_good_reply(row):
            with_good_reply.append(questions)
        else:
            others.append(questions)
    distinct = distinct_questions([*with_good_reply, *others], inputs.expects_tool_call)
    return sorted(distinct, key=lambda question: question.row)


def _run_both_models(
    baseline: Baseline | None, ours: RunInputs, our_inputs: ModelInputs, theirs: RunInputs, their_inputs: ModelInputs
) -> tuple[_ComparedModel, _ComparedModel]:
    """Run the baseline or else the base model, then the tuned model, and return them in that order.

    The model that each run began from is scored too. Only one model is in memory at a time.
    """
    models = ours.models
    if baseline is None:
        start = run_model(models, "base", "base", our_inputs)
        tuned = run_model(models, "tuned", "tuned", our_inputs, start.anchors)
        return _ComparedModel(theirs, start, start.scores), _ComparedModel(ours, tuned, start.scores)

    if isinstance(baseline.source, BaseModel):  # drift is measured from this model
        other = run_model(models.for_model(baseline.source), "tuned", "other", our_inputs)
        gc.collect()
        start = run_model(models, "base", "base", ModelInputs(ours.sequences, general_chats=()))
        tuned = run_model(models, "tuned", "tuned", our_inputs, other.anchors)
        return _ComparedModel(theirs, other, start.scores), _ComparedModel(ours, tuned, start.scores)

    # Each run drifts from its own start. Where both read the same tokens, our start is the reference of both.
    their_sequences = theirs.sequences if baseline.own_rows else []
    their_start = run_model(
        theirs.models, "base", "other run's base", ModelInputs(their_sequences, theirs.general_chats)
    )
    other = run_model(theirs.models, "tuned", "other", their_inputs, their_start.anchors)
    theirs.models.unload()
    start = run_model(models, "base", "base", ModelInputs(ours.sequences, ours.general_chats))
    tuned = run_model(models, "tuned", "tuned", our_inputs, start.anchors)
    return _ComparedModel(theirs, other, their_start.scores or start.scores), _ComparedModel(ours, tuned, start.scores)


def _grade(
    data: ScoredRows,
    questions: Sequence[Question],
    base: _ComparedModel,
    tuned: _ComparedModel,
    options: EvaluationOptions,
) -> tuple[Grades, list[dict[str, Any]]]:
    """Grade both models' replies. Return the grades, and the JSON's `samples`: each prompt with its replies."""
    base_replies = base.results.replies
    tuned_replies = tuned.results.replies
    answers = []
    graded_positions = []  # of the questions whose reference is a good reply, and was not cut short
    for position, (question, before, after) in enumerate(zip(questions, base_replies, tuned_replies, strict=True)):
        prompt = tuned.inputs.prompt_text(question)
        answers.append(Answered(data.origins[question.row], prompt, question.reference.text, before.text, after.text))
        if question.reference.has_ended and data.kind.shows_a_good_reply(data.rows[question.row]):
            graded_positions.append(position)

    grades = grade_replies(
        [answers[position] for position in graded_positions],
        list(tuned.inputs.responder.classes),
        base.inputs.find_calls,
        tuned.inputs.find_calls,
        options.user_metrics,
    )
    if questions:
        base_ended = [reply.has_ended for reply in base_replies]
        tuned_ended = [reply.has_ended for reply in tuned_replies]
        grades.metrics["replies_ended"] = compare_hits("replies that end", base_ended, tuned_ended)

    is_right = {graded_positions[index]: right for index, right in grades.is_right.items()}
    samples = []
    for position, question in enumerate(questions):
        reference = None
        if data.kind.shows_a_good_reply(data.rows[question.row]):
            reference = _shown_text(question.reference)
        sample: dict[str, Any] = {
            "prompt": answers[position].prompt,
            "reference": reference,
            "base": _shown_text(base_replies[position]),
            "tuned": _shown_text(tuned_replies[position]),
            "origin": answers[position].origin,
            "is_right": is_right.get(position),
            "ended": tuned_replies[position].has_ended,
        }
        if question.prompt.images:
            sample["images"] = [image_for_report(image) for image in question.prompt.images]
        samples.append(sample)
    return grades, samples


def _compare_by_evaluator(
    evaluator: Evaluator,
    data: EvaluatedRows,
    questions: Sequence[Question],
    base: _ComparedModel,
    tuned: _ComparedModel,
) -> dict[str, Comparison]:
    """Ask an evaluator for its figures' values on each row, and return their means and intervals by name."""

    def output_of(model: _ComparedModel) -> ModelOutput:
        answered = zip(questions, model.results.replies, strict=True)
        return ModelOutput(
            measured=model.results.measured[evaluator],
            replies=[(question.row, list(reply.ids)) for question, reply in answered],
            tokenizer=model.inputs.tokenizer,
            stop_token_ids=model.inputs.run.stop_token_ids,
        )

    metrics = {}
    for figure in evaluator.row_values(data, output_of(base), output_of(tuned)):
        sample = Sample(figure.prompts, figure.weights)
        metrics[figure.name] = sample.compare_hits_or_means(
            figure.label, figure.base, figure.tuned, better=figure.better
        )
    return metrics


def _recipe_figures(
    run: FinishedRun, recipe: Recipe, data: ScoredRows, base: _ComparedModel, tuned: _ComparedModel
) -> RecipeFigures | None:
    """Return what the recipe's `score` gives each row, or None if it has no `score` or takes another kind of rows."""
    if recipe.score is None or data.kind is not recipe.rows:
        return None
    settings = dict(run.record.train_settings)
    if not settings:  # an adapter of plain PEFT has none
        settings = compose(recipe, names_data=True).trainer_settings

    score_row = functools.partial(recipe.score, field_defaults(recipe.config_class) | settings)
    return RecipeFigures(
        base=figures_by_row(base.results.scores, base.reference_scores, len(data.rows), score_row),
        tuned=figures_by_row(tuned.results.scores, tuned.reference_scores, len(data.rows), score_row),
    )


def _compare_drift(chat_count: int, base: ModelResults, tuned: ModelResults) -> Comparison:
    """Compare the two models' drift for each token of the general chats. No model's interval goes below 0."""
    chats = Sample(range(chat_count), [len(anchor.ids) for anchor in tuned.anchors])
    drift = chats.compare_means("drift", base.drift, tuned.drift, better=-1)
    if any(base.drift):
        base_drift = drift.base.at_least(0.0)
    else:  # drift was measured from this very model
        base_drift = Estimate(0.0)
    return replace(drift, base=base_drift, tuned=drift.tuned.at_least(0.0))


def _general_samples(inputs: RunInputs, base: ModelResults, tuned: ModelResults) -> list[dict[str, Any]]:
    """Return each general prompt with both models' replies and its drift. The replies that changed most come first."""
    if not len(base.general_replies) == len(tuned.general_replies) == len(tuned.drift):
        return []

    samples: list[dict[str, Any]] = []
    chats = zip(inputs.general_questions, base.general_replies, tuned.general_replies, tuned.drift, strict=True)
    for question, before, after, drift in chats:
        sample = {
            "prompt": inputs.prompt_text(question),
            "base": _shown_text(before),
            "tuned": _shown_text(after),
            "drift": drift / question.reference_tokens,
        }
        samples.append(sample)
    return sorted(samples, key=lambda sample: (sample["base"] == sample["tuned"], -sample["drift"]))


def _shown_text(reply: Reply) -> str:
    """Return a reply's text, with a mark after it if it was cut short."""
    if reply.has_ended:
        return reply.text
    return reply.text + " [...]"


def _notes_on_method(
    metrics: Mapping[str, Comparison],
    row_count: int,
    inputs: ModelInputs,
    possible_prompts: int,
    options: EvaluationOptions,
) -> list[str]:
    """Return the notes that tell the user how the figures were measured, and what they leave out."""
    notes = []
    if any(metric.label == FROM_CHANCE for metric in metrics.values()):
        notes.append(_TIES)
    if row_count < _FEW_ROWS:
        notes.append("so few rows can show only a large change")

    if inputs.questions:
        notes.append(_note_on_replies(inputs, possible_prompts))
    elif not possible_prompts:
        notes.append("no replies were generated, since these rows have loss on every token and so no prompt")
    if inputs.questions and options.schema is not None and inputs.schema is None:
        notes.append("replies are not held to the shape that the run learnt, since these references have another")

    cut = sum(not question.reference.has_ended for question in inputs.questions)
    if cut:
        notes.append(f"matches leave out the references that dataset.max_length cut short: {cut:,} of them")
    if options.user_metrics and cut == len(inputs.questions):
        notes.append("metric= had no reply to judge")
    if "drift" in metrics:
        chats = len(inputs.general_chats)
        notes.append(f"drift is the KL divergence from the base, in nats a token, in {chats} chats on other things")
    return notes


def _note_on_replies(inputs: ModelInputs, possible_prompts: int) -> str:
    """Return the note that says how the replies were generated, and to how many of the prompts."""
    if inputs.answers_freely:
        how = f"greedy, of up to {inputs.max_new_tokens:,} tokens"
    elif inputs.schema is not None:
        how = f"greedy, of up to {inputs.max_new_tokens:,} tokens, held to the schema (schema=false frees both models)"
    else:
        how = "the likeliest of the run's labels (classes=false frees both models)"

    note = f"replies are {how}, to {len(inputs.questions):,} different prompts"
    if len(inputs.questions) < possible_prompts:
        note += f" of {possible_prompts:,} (generate=all asks every one)"
    return note
