"""`against=`: the run or the model that takes the base model's place, and the rows that are fair to both."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.core.config import Config, expand_home
from recipes.core.errors import UserError
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, BaseModel
from recipes.data.for_scoring import ScoredRows, command_names_rows, rows_to_score
from recipes.data.history import prompts_of
from recipes.data.rules_of_run import prompt_rules_of
from recipes.models.base_model import UntrustedKernel, check_model_name, resolve_model
from recipes.models.hub import fetch_weights, reading_model
from recipes.models.peft_folder import find_peft_folder
from recipes.run_folder.finished_run import IF_TRUSTED, FinishedRun
from recipes.run_folder.folder import MODEL, is_checkpoint_folder, is_run_folder
from recipes.run_folder.migrate import is_same_setting
from recipes.run_folder.opening import open_run
from recipes.run_folder.schema import flatten

_NEW_ROWS = "Name rows that are new to both with dataset.path=FILE."
_NOT_COMPARED = ("plugins.", "parallel.", "checkpoint_minutes", "curve_points", "keep_optimizer")


@dataclass(frozen=True)
class OtherModel:
    """The run or the model that `against=` names."""

    name: str  # as the user wrote it
    source: FinishedRun | BaseModel
    # The rows in the other run's own tokens, if it has another tokenizer, template or system prompt than the run.
    own_rows: list[Row] | None = None


def find_other_model(run: FinishedRun, named: str, allow_code: str) -> OtherModel:
    """Open the run, checkpoint or PEFT adapter that `against=` names, or else resolve the name as a model's."""
    name = expand_home(named)
    path = Path(name)
    is_ours = is_run_folder(path) or (path.name == MODEL and is_run_folder(path.parent)) or is_checkpoint_folder(path)
    if is_ours or find_peft_folder(str(path), None):
        return OtherModel(named, open_run({"run": named, "base": "", "allow_code": allow_code}))

    try:
        check_model_name(name)
        settings = run.model.model_copy(update={"name": name, "revision": None})
        model = resolve_model(settings, allows_kernel=run.allows_code)
    except UntrustedKernel:
        raise UserError(f"the config of {named} names a kernel, which is code. {IF_TRUSTED}") from None
    except UserError as error:
        raise UserError(str(error).replace("model.name", "against")) from None
    return OtherModel(named, model)


def fair_rows(run: FinishedRun, against: OtherModel, data: ScoredRows, config: Config) -> tuple[ScoredRows, OtherModel]:
    """Return the rows that neither the run nor the other model was trained on, and that both can read.

    The other model is returned too, with its `own_rows` if it tokenizes the rows in another way than the run.
    """
    other = against.source
    if isinstance(other, BaseModel):
        _check_vocabulary(run, against.name, other)
        fetch_weights(other.name, other.revision)
        return data, against

    data = _without_trained_rows(data, run, other)
    if _tokenization_of(run) == _tokenization_of(other):
        return data, against

    if not (command_names_rows(config) or other.holds_rows_out):
        raise UserError(f"{against.name} reads rows in another way, and held none out. {_NEW_ROWS}")
    shared = _rows_as_tokenized_by(other, run, data, config)
    if not shared:
        raise UserError(f"{against.name} has another tokenizer, template or system prompt, and other rows. {_NEW_ROWS}")
    note = f"each run reads the rows in its own way, and {len(shared):,} of {len(data.rows):,} are the same to both"
    data = replace(data.only(list(shared)), notes=(*data.notes, note))
    return data, replace(against, own_rows=list(shared.values()))


def differing_settings(run: FinishedRun, against: OtherModel) -> dict[str, list[Any]]:
    """Return each setting in which two runs differ, with the other run's value and then the run's."""
    other = against.source
    if isinstance(other, BaseModel):
        return {}
    if not (run.record.train_settings and other.record.train_settings):  # an adapter of plain PEFT has none
        return {}

    theirs = _settings_to_compare(other)
    ours = _settings_to_compare(run)
    differences = {}
    for key in ours | theirs:
        if not is_same_setting(theirs.get(key), ours.get(key)):
            differences[key] = [theirs.get(key), ours.get(key)]
    return differences


def _settings_to_compare(run: FinishedRun) -> dict[str, Any]:
    """Return a run's recipe, its size and the settings that shape its result, by dotted keys."""
    facts = {"recipe": run.recipe, "steps": run.summary.steps, "training rows": run.summary.train_rows}
    settings = {key: value for key, value in run.record.flat_settings().items() if not key.startswith(_NOT_COMPARED)}
    return facts | settings | flatten(run.record.own_plugins, "plugins.")


def _without_trained_rows(data: ScoredRows, *runs: FinishedRun) -> ScoredRows:
    """Return the rows whose prompts none of the runs was trained on. Raise `UserError` if there are none."""
    from recipes.data.holdout import among

    kept = list(range(len(data.rows)))
    # The note that trained rows flatter the scores no longer holds.
    notes = [note for note in data.notes if "flatter" not in note]
    for run in runs:
        prompts = prompts_of(run)
        if prompts is None or data.prompts is None:
            notes.append(f"the rows that {run.folder} was trained on are not known, so some of these may be among them")
        else:
            is_seen = among(data.prompts, prompts.seen.digests)
            kept = [position for position in kept if not is_seen[position]]

    if not kept:
        raise UserError(
            f"one run or the other was trained on each of these {len(data.rows):,} rows: {data.described}. {_NEW_ROWS} "
            "Runs on the same data, with the same dataset.seed, hold out the same rows."
        )
    left_out = len(data.rows) - len(kept)
    if left_out:
        notes.append(f"{left_out:,} of {len(data.rows):,} rows are left out, as one of the runs was trained on them")

    seen = None if data.seen is None else 0
    return replace(data.only(kept), seen=seen, notes=tuple(notes))


def _tokenization_of(run: FinishedRun) -> list[Any]:
    """Return all that decides which tokens a run makes of a row, for comparing with another run's."""
    tokenizer = run.tokens().tokenizer
    return [tokenizer.get_vocab(), tokenizer.chat_template, prompt_rules_of(run), run.dataset.max_pixels]


def _rows_as_tokenized_by(other: FinishedRun, run: FinishedRun, data: ScoredRows, config: Config) -> dict[int, Row]:
    """Return the other run's tokens for each of the run's rows that it has too, by the row's position in `data`."""
    is_one_file = command_names_rows(config)  # or else each run has its own held-out rows
    if is_one_file:
        kind = data.kind
    else:
        kind = other.trained_by().rows
    theirs = rows_to_score(other, config, kind)
    if theirs.kind is not data.kind:
        return {}

    their_rows = dict(zip(_row_keys(other, theirs, by_origin=is_one_file), theirs.rows, strict=True))
    shared: dict[int, Row] = {}
    for position, key in enumerate(_row_keys(run, data, by_origin=is_one_file)):
        if key in their_rows:
            shared[position] = their_rows[key]
    return shared


def _row_keys(run: FinishedRun, data: ScoredRows, *, by_origin: bool) -> list[tuple[Any, ...]]:
    """Return a key for each row that no tokenizer changes: the digest of its prompt, and the text of its replies.

    Two runs may put a prompt into different words. So with `by_origin`, which is for rows of one file, the row's place
    in the file stands for its prompt.
    """
    tokenizer = run.tokens().tokenizer

    def reply_without_spaces(sequence: Row) -> str:
        learnt = [label for label in sequence["labels"] if label != NO_LOSS]
        return "".join(tokenizer.decode(learnt, skip_special_tokens=True).split())

    if by_origin or data.prompts is None:
        prompts = data.origins
    else:
        prompts = data.prompts.tolist()

    keys = []
    for prompt, row in zip(prompts, data.rows, strict=True):
        replies = [reply_without_spaces(sequence) for sequence in data.kind.sequences(row)]
        keys.append((prompt, *replies))
    return keys


def _check_vocabulary(run: FinishedRun, name: str, model: BaseModel) -> None:
    """Raise `UserError` unless each of a model's tokens has the same id for the run, which may have added more."""
    from transformers import AutoTokenizer

    ours = run.tokens().tokenizer.get_vocab()
    trusted = run.model.trust_remote_code
    with reading_model(model.name, model.revision, has_own_code=trusted):
        tokenizer = AutoTokenizer.from_pretrained(model.name, revision=model.revision, trust_remote_code=trusted)
        theirs = tokenizer.get_vocab()
    if any(ours.get(token) != number for token, number in theirs.items()):
        raise UserError(f"against={name} has another vocabulary than the run. Tune it too, and name that run.")
