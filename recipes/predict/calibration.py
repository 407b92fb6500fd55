"""The labelled rows that `min_accuracy=` picks its threshold on: the run's held-out ones, or a file's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.config import Config, expand_home
from recipes.core.errors import UserError
from recipes.data.for_scoring import SEEN_ROWS_FLATTER, ScoredRows, rows_to_score
from recipes.data.history import prompts_of
from recipes.data.prompt_rules import PromptTemplate, parse_prompt_setting
from recipes.data.readers.source import Source
from recipes.data.row_kinds import COMPLETIONS
from recipes.data.rules_of_run import classes_of, prompt_rules_of
from recipes.images.references import IMAGE_REFS
from recipes.predict.choice import Choice, choice_behind
from recipes.run_folder.finished_run import FinishedRun

if TYPE_CHECKING:
    from recipes.evaluate.questions import Question

_NAME_A_FILE = "Name a file of labelled rows that the run has not seen: calibration=FILE"
# The `dataset.*` settings that say how a row is asked and where its label is. They hold for `calibration=` too.
_SHARED_SETTINGS = ("system_prompt", "prompt", "completion", "columns", "images", "image_root")


@dataclass(frozen=True)
class CalibrationRows:
    """Different prompts with their labels. The run is not known to have been trained on any."""

    questions: Sequence[Question]
    file: str | None  # None for the run's held-out rows
    choice: Choice | None  # None if no held-out row is among them
    notes: Sequence[str]

    @property
    def described(self) -> str:
        if self.file:
            return f"rows of {self.file}"
        return "held-out rows"


def read_calibration_rows(run: FinishedRun, config: Config, file: str) -> CalibrationRows:
    """Return the rows of `file` that may count, or the held-out rows if it is "". Raise a `UserError` if none may."""
    defaults = compose(DEFAULT_RECIPE, names_data=True)
    choice = choice_behind(run)
    if file:
        data = _read_file(run, _config_for_file(expand_home(file), config, defaults))
    else:
        _check_held_out_rows(run, config, choice)
        data = rows_to_score(run, defaults, COMPLETIONS)

    unseen, has_held_out_rows = _without_seen_rows(run, data, choice)
    questions = _labelled_questions(run, unseen)

    # The rows that would flatter the run are left out, so the note that they do is untrue here.
    notes = [note for note in data.notes if not note.endswith(SEEN_ROWS_FLATTER)]
    if len(unseen.rows) < len(data.rows):
        notes.append(f"rows that do not count, since the run has seen them: {len(data.rows) - len(unseen.rows):,}")
    if len(questions) < len(unseen.rows):
        others = len(unseen.rows) - len(questions)
        notes.append(f"rows that do not count, since they repeat a prompt or lack a label: {others:,}")

    if has_held_out_rows:
        return CalibrationRows(questions, file or None, choice, notes)
    return CalibrationRows(questions, file or None, None, notes)


def _check_held_out_rows(run: FinishedRun, config: Config, choice: Choice) -> None:
    """Raise a `UserError` if the run's held-out rows cannot vouch for the answers that this command gets."""
    if not run.holds_rows_out:
        raise UserError(f"min_accuracy= needs labelled rows, and the run in {run.folder} held none out. {_NAME_A_FILE}")
    if run.dataset.corrects_held_out_rows:
        raise UserError(
            "the run's rows were corrected before any were held out, so the held-out rows may be easier than new "
            f"ones, and can promise nothing. {_NAME_A_FILE}"
        )
    if not choice.share_of_risk:
        raise UserError(f"the held-out rows chose {choice.described}, so they can promise nothing. {_NAME_A_FILE}")

    rules = prompt_rules_of(run, config)
    if "dataset.prompt" in config.given:
        rules = replace(rules, template=PromptTemplate.of(parse_prompt_setting(config.dataset.prompt or "")))
    if rules != prompt_rules_of(run):
        raise UserError(
            "the held-out rows were asked with another dataset.prompt or dataset.system_prompt than this command's, "
            f"so they can promise nothing of its answers. {_NAME_A_FILE}"
        )


def _config_for_file(file: str, config: Config, defaults: Config) -> Config:
    """Return the config of a command that names `file` as its rows, and asks them as this command asks its own."""
    shared = config.given_in("dataset").intersection(_SHARED_SETTINGS)
    values = {f"dataset.{key}": getattr(config.dataset, key) for key in shared}
    values["dataset.path"] = file
    return defaults.with_values({**values, "given": frozenset(values)})


def _read_file(run: FinishedRun, config: Config) -> ScoredRows:
    """Return the tokenized rows of the file that `config` names. Any error says that it is about `calibration=`."""
    Source("calibration", config.dataset).find()
    try:
        return rows_to_score(run, config, COMPLETIONS)
    except UserError as error:
        raise UserError(f"calibration={config.dataset.path} cannot be read as labelled rows:\n{error}") from None


def _without_seen_rows(run: FinishedRun, data: ScoredRows, choice: Choice) -> tuple[ScoredRows, bool]:
    """Return the rows that the run was not trained on, and whether any of its held-out rows may be among them.

    Held-out rows are left out too, if they chose among more candidates than can be counted.
    """
    from recipes.data.holdout import among

    prompts = prompts_of(run)
    if prompts is None or data.prompts is None:
        return data, bool(choice.share_of_risk)

    is_held_out = among(data.prompts, prompts.held_out)
    is_unseen = ~among(data.prompts, prompts.seen.digests)
    if not choice.share_of_risk:
        is_unseen &= ~is_held_out
    if not is_unseen.any():
        raise UserError(f"the run has seen every row of {data.described}, so they promise nothing. {_NAME_A_FILE}")
    return data.only(is_unseen.nonzero()[0].tolist()), bool(is_held_out[is_unseen].any())


def _labelled_questions(run: FinishedRun, data: ScoredRows) -> list[Question]:
    """Return a question for each different prompt with a reference. Raise a `UserError` if none is a label of the run.

    A prompt that is repeated counts once, since the model would give it the same answer.
    """
    from recipes.evaluate.questions import distinct_questions, questions_of

    vision = None
    if any(row.get(IMAGE_REFS) for row in data.rows):
        vision = run.vision
    sequences = [data.kind.sequences(row)[0] for row in data.rows]
    by_row = questions_of(sequences, run.tokens().tokenizer, run.stop_token_ids, vision)
    distinct = distinct_questions(by_row, expects_tool_call=lambda question: False)
    questions = [question for question in distinct if question.reference.has_ended]

    classes = classes_of(run)
    if {question.reference.text.strip() for question in questions}.isdisjoint(classes):
        raise UserError(f"no row of {data.described} has a label of the run, such as {classes[0]!r}. {_NAME_A_FILE}")
    return questions
