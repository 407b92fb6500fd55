"""The task's own figure at the end of a run, beside the baselines that cost next to nothing.

The tuned model is not asked again. Its curve has which held-out rows it answers exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

from recipes.core.run import Run
from recipes.evaluate.baselines.caveats import CHOSEN_BY_THESE_ROWS, CORRECTED_TOO, NOT_HELD_TO_LABELS
from recipes.evaluate.baselines.examples import MOST_ROWS, training_examples
from recipes.evaluate.baselines.simple import NoBaseline, commonest_answer, tfidf_answers
from recipes.evaluate.baselines.worth import judge_worth, named_after_baselines
from recipes.evaluate.intervals import Comparison, Sample
from recipes.evaluate.questions import questions_of
from recipes.planning.curve import scoring_order
from recipes.run_folder.curve import Curve, read_curve
from recipes.run_folder.schema import Accuracy
from recipes.run_folder.summary import Conclusion

_LEAST_ROWS = 1000  # that the baselines may learn from, however short the run was


def with_task_figure(run: Run, model_step: int, conclusion: Conclusion) -> Conclusion:
    """Return the conclusion with the held-out accuracy if replies are right or wrong, and for labels the baselines."""
    curve = read_curve(run.folder)
    is_measured = 0 in curve.exact_matches and model_step in curve.exact_matches
    if not (is_measured and (run.data.has_exact_replies or curve.has_right_answers)):
        return conclusion

    accuracy = Accuracy(before=curve.exact_match(0), after=curve.exact_match(model_step), rows=round(sum(curve.rows)))
    conclusion = replace(conclusion, accuracy=accuracy)
    if not run.data.classes or run.data.vision:
        return conclusion

    rows_seen = run.steps * run.config.train.batch_size
    most_rows = min(MOST_ROWS, max(_LEAST_ROWS, rows_seen))  # so that the baselines take a small share of the time
    examples = training_examples(run.data, run.recipe.rows, [run.data.stop_token_id], most_rows)
    prompts, references = _held_out_questions(run)
    if not examples.rows or len(references) != accuracy.rows:
        return conclusion

    answers = {"commonest": [commonest_answer(examples.rows)] * len(prompts)}
    notes = []
    try:
        answers["tfidf"] = tfidf_answers(examples.rows, prompts, run.data.tokenizer)
    except NoBaseline as reason:
        notes.append(f"TF-IDF is left out, since {reason}")
    if not examples.are_all:
        notes.append(f"the baselines learn from a sample of {len(examples.rows):,} training rows")
    if conclusion.model_chosen_by:
        notes.append(CHOSEN_BY_THESE_ROWS)
    if run.config.dataset.corrects_held_out_rows:
        notes.append(CORRECTED_TOO)

    baselines = {}
    for name, of_baseline in answers.items():
        is_right = [answer == reference for answer, reference in zip(of_baseline, references, strict=True)]
        baselines[name] = _beside_the_model(run, curve, model_step, _sums_by_group(run, is_right))
    untuned = _beside_the_model(run, curve, model_step, curve.exact_matches[0])
    worth = judge_worth("accuracy", {"base": untuned, **baselines})
    if worth.verdict != "better" and accuracy.after < 1:
        notes.append(NOT_HELD_TO_LABELS)
    return replace(
        conclusion,
        baselines={name: asdict(comparison) for name, comparison in named_after_baselines(baselines).items()},
        worth=worth.model_copy(update={"notes": notes}),
    )


def _held_out_questions(run: Run) -> tuple[list[Sequence[int]], list[str]]:
    """Return the prompt and the reply of each held-out row that has just one reply.

    The curve counts a longer chat as right only if all its replies are, which no baseline is asked for.
    """
    assert run.data.held_out is not None
    sequences = [run.recipe.rows.sequences(row)[0] for row in run.data.held_out.to_list()]
    by_row = questions_of(sequences, run.data.tokenizer, [run.data.stop_token_id])
    single = [questions[0] for questions in by_row if len(questions) == 1]
    return [question.prompt for question in single], [question.reference.text.strip() for question in single]


def _group_size(run: Run) -> int:
    """Return how many held-out rows make one of the curve's groups."""
    return scoring_order(len(run.data.prompts.held_out), run.config.train.batch_size).batch_size


def _sums_by_group(run: Run, is_right: Sequence[bool]) -> list[float]:
    size = _group_size(run)
    return [sum(is_right[first : first + size]) for first in range(0, len(is_right), size)]


def _beside_the_model(run: Run, curve: Curve, model_step: int, right_by_group: Sequence[float]) -> Comparison:
    """Compare the model's accuracy with a baseline's, given how many rows of each group the baseline has right."""
    groups = Sample(run.data.prompts.held_out[:: _group_size(run)].tolist(), curve.rows, are_groups=True)
    comparison = groups.compare_hits("accuracy", right_by_group, curve.exact_matches[model_step])
    return replace(comparison, rows=round(sum(curve.rows)))
