"""Compares a run's model with its base model or what `against=` names, and with the baselines."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from recipes.core.run import BaseModel, Recipe
from recipes.data.for_scoring import ScoredRows
from recipes.evaluate.against import OtherModel
from recipes.evaluate.baselines.measuring import Baselines
from recipes.evaluate.baselines.worth import judge_worth, named_after_baselines
from recipes.evaluate.grader import ComparedModel, Grader
from recipes.evaluate.harness import compare_tasks
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.evaluate.measures import FROM_CHANCE
from recipes.evaluate.questions import Question, distinct_questions, evenly_spaced
from recipes.evaluate.replies import Grades
from recipes.evaluate.runner import EvaluationOptions, ModelInputs, ModelResults, RunInputs, run_model
from recipes.evaluate.samples import changes_of, general_samples_of, samples_of
from recipes.evaluate.task_figure import TaskFigure, are_free_replies, choose_task_figure
from recipes.evaluate.tasks.findings import compare_hits
from recipes.inference.models import Models
from recipes.methods.evaluator import EvaluatedRows
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.schema import Worth

_FEW_ROWS = 20
_TIES = "before DPO every pair is a tie, so the change in reward accuracy is counted from chance, 50%"


@dataclass(frozen=True)
class _Measured:
    """The figures of the tuned model beside the other one."""

    metrics: dict[str, Comparison]
    grades: Grades  # with the notes and errors of all figures
    figure: TaskFigure | None


def compare(
    run: FinishedRun,
    recipe: Recipe,
    models: Models,
    data: ScoredRows,
    options: EvaluationOptions,
    other: OtherModel | None,
) -> tuple[dict[str, Any], Worth | None]:
    """Run the models on the rows. Return the measured part of the command's JSON, and whether tuning was worth it."""
    ours = RunInputs(run, models, [data.kind.sequences(row) for row in data.rows])
    theirs = _inputs_of_other(other, ours, data)
    evaluated_rows = EvaluatedRows(
        rows=data.rows,
        origins=data.origins,
        kind=data.kind,
        are_of_the_recipes_kind=data.kind is recipe.rows,
        are_shared=not (other and other.own_rows),
    )
    for evaluator in options.evaluators:
        evaluator.prepare(models, evaluated_rows)
    gc.collect()  # of any model that an evaluator loaded

    possible_questions = _possible_questions(ours, data)
    questions = evenly_spaced(possible_questions, ours.prompt_count(possible_questions, options))
    schema = ours.schema_for(questions, options)
    our_inputs = ours.for_model(questions, options, schema)
    their_inputs = theirs.for_model(questions, options, schema)
    base, tuned = _run_both_models(other, ours, our_inputs, theirs, their_inputs)

    grader = Grader(recipe, evaluated_rows, questions, tuned, options)
    measured = _measure(grader, base)
    grades = measured.grades
    notes = _notes_on_method(measured.metrics, len(data.rows), our_inputs, len(possible_questions), options)
    if schema is not None and options.schema_is_given and not ours.references_fit(questions, schema):
        notes.append("many references do not fit the schema, so a reply that is held to it cannot match them")
    notes += grades.notes

    samples = samples_of(grader, base, grades.is_right)
    changes = None
    if questions and are_free_replies(measured.metrics, measured.figure):
        changes = changes_of(base.results.replies, tuned.results.replies)

    baselines: dict[str, Comparison] = {}
    worth = None
    if options.measures_baselines and measured.figure:
        baselines, worth = _beside_baselines(grader, our_inputs, measured, measured.figure)

    as_json = {
        "metrics": {name: asdict(comparison) for name, comparison in measured.metrics.items()},
        "not_shown": grades.not_shown + _figures_decided_by_constraint(our_inputs, grades),
        "baselines": {name: asdict(comparison) for name, comparison in named_after_baselines(baselines).items()},
        "changes": changes,
        "schema": schema,
        **grades.details,
        "samples": samples,
        "general_samples": general_samples_of(ours, base.results, tuned.results),
        "errors": grades.errors,
        "notes": notes,
    }
    return as_json, worth


def _measure(grader: Grader, base: ComparedModel) -> _Measured:
    """Return every figure of the two models, in the order in which they are shown."""
    tuned = grader.tuned
    grades = grader.by_replies([reply.text for reply in base.results.replies], base.inputs.find_calls)
    if grader.questions:
        base_ended = [reply.has_ended for reply in base.results.replies]
        tuned_ended = [reply.has_ended for reply in tuned.results.replies]
        grades.metrics["replies_ended"] = compare_hits("replies that end", base_ended, tuned_ended)

    metrics: dict[str, Comparison] = {}
    by_evaluator = {}
    for evaluator in grader.options.evaluators:
        by_evaluator[evaluator] = grader.by_evaluator(evaluator, base)
        metrics |= by_evaluator[evaluator]
        grades.notes += evaluator.notes
        grades.errors += evaluator.errors

    by_scores, notes = grader.by_scores(base.results.scores, base.reference_scores, range(len(grader.data.rows)))
    grades.notes += notes
    metrics |= by_scores | grades.metrics

    chat_count = len(tuned.inputs.general_chats)
    if chat_count and len(base.inputs.general_chats) == chat_count:
        metrics["drift"] = _compare_drift(chat_count, base.results, tuned.results)
    metrics |= compare_tasks(base.results.task_scores, tuned.results.task_scores)
    return _Measured(metrics, grades, choose_task_figure(metrics, grades, by_evaluator, grader.options))


def _beside_baselines(
    grader: Grader, inputs: ModelInputs, measured: _Measured, figure: TaskFigure
) -> tuple[dict[str, Comparison], Worth]:
    """Measure the baselines, and judge whether the tuned model beats them and the base model as it is."""
    baselines = Baselines(grader, inputs, figure, labels=measured.grades.labels)
    baselines.measure()
    candidates = {"base": measured.metrics[figure.name], **baselines.comparisons}
    worth = judge_worth(figure.name, candidates, better=figure.better)
    return baselines.comparisons, worth.model_copy(update={"notes": baselines.notes})


def _figures_decided_by_constraint(inputs: ModelInputs, grades: Grades) -> list[str]:
    """Return the figures that say nothing of a model, because its replies were held to labels or to a schema."""
    if inputs.answers_freely:
        return []
    if inputs.schema is None:
        return ["replies_ended"]
    if "json_valid" in grades.metrics:
        return ["json_valid"]
    return []


def _inputs_of_other(other: OtherModel | None, ours: RunInputs, data: ScoredRows) -> RunInputs:
    """Return the rows as the other model reads them. Unless it is another run's, it reads them as the run does."""
    if other is None or isinstance(other.source, BaseModel):
        return ours
    rows = other.own_rows or data.rows
    sequences_by_row = [data.kind.sequences(row) for row in rows]
    return RunInputs(other.source, ours.models.for_run(other.source), sequences_by_row)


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
    other: OtherModel | None, ours: RunInputs, our_inputs: ModelInputs, theirs: RunInputs, their_inputs: ModelInputs
) -> tuple[ComparedModel, ComparedModel]:
    """Run the other model or else the base model, then the tuned model, and return them in that order.

    The model that each run began from is scored too. Only one model is in memory at a time.
    """
    models = ours.models
    if other is None:
        start = run_model(models, "base", "base", our_inputs)
        tuned = run_model(models, "tuned", "tuned", our_inputs, start.anchors)
        return ComparedModel(theirs, start, start.scores), ComparedModel(ours, tuned, start.scores)

    if isinstance(other.source, BaseModel):  # drift is measured from this model
        their_results = run_model(models.for_model(other.source), "tuned", "other", our_inputs)
        gc.collect()
        start = run_model(models, "base", "base", ModelInputs(ours.sequences, general_chats=()))
        tuned = run_model(models, "tuned", "tuned", our_inputs, their_results.anchors)
        return ComparedModel(theirs, their_results, start.scores), ComparedModel(ours, tuned, start.scores)

    # Each run drifts from its own start. Where both read the same tokens, our start is the reference of both.
    their_sequences = theirs.sequences if other.own_rows else []
    their_start = run_model(
        theirs.models, "base", "other run's base", ModelInputs(their_sequences, theirs.general_chats)
    )
    their_results = run_model(theirs.models, "tuned", "other", their_inputs, their_start.anchors)
    theirs.models.unload()
    start = run_model(models, "base", "base", ModelInputs(ours.sequences, ours.general_chats))
    tuned = run_model(models, "tuned", "tuned", our_inputs, start.anchors)
    return ComparedModel(theirs, their_results, their_start.scores or start.scores), ComparedModel(
        ours, tuned, start.scores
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
