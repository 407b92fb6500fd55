"""`against=`: the run or the model that takes the base model's place, and the rows that are fair to both."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.core.config import Config, expand_home
from recipes.core.errors import UserError
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, BaseModel
from recipes.data.for_scoring import ScoredRows, names_rows, rows_to_score
from recipes.data.history import prompts_of
from recipes.data.rules_of_run import prompt_rules_of
from recipes.models.base_model import KernelNamed, check_model_name, resolve_model
from recipes.models.hub import fetch_weights, reading_model
from recipes.models.peft_folder import find_peft_folder
from recipes.run_folder.finished_run import IF_TRUSTED, FinishedRun
from recipes.run_folder.folder import MODEL, is_checkpoint_folder, is_run_folder
from recipes.run_folder.migrate import is_same_setting
from recipes.run_folder.opening import open_run
from recipes.run_folder.schema import flatten

_NEW_ROWS = "Name rows that are new to both with dataset.path=FILE."
_NOT_SETTINGS = ("plugins.", "parallel.", "checkpoint_minutes", "curve_points", "keep_optimizer")


@dataclass(frozen=True)
class Baseline:
    name: str
    source: FinishedRun | BaseModel
    own_rows: list[Row] | None = None  # the same rows, where its tokenizer, template or system prompt gives others


def find_rival(run: FinishedRun, named: str, allow_code: str) -> Baseline:
    path = Path(expand_home(named))
    is_ours = is_run_folder(path) or (path.name == MODEL and is_run_folder(path.parent)) or is_checkpoint_folder(path)
    if is_ours or find_peft_folder(str(path), None):
        return Baseline(named, open_run({"run": named, "base": "", "allow_code": allow_code}))
    try:
        check_model_name(name := expand_home(named))
        asked = run.model.model_copy(update={"name": name, "revision": None})
        model = resolve_model(asked, allows_kernel=run.allows_code)
    except KernelNamed:
        raise UserError(f"the config of {named} names a kernel, which is code. {IF_TRUSTED}") from None
    except UserError as error:
        raise UserError(str(error).replace("model.name", "against")) from None
    return Baseline(named, model)


def fair_rows(run: FinishedRun, rival: Baseline, data: ScoredRows, config: Config) -> tuple[ScoredRows, Baseline]:
    """Those that neither was trained on, and that both can read."""
    if isinstance(other := rival.source, BaseModel):
        _check_vocabulary(run, rival.name, other)
        return data, rival
    data = _unseen(data, run, other)
    if _reading(run) == _reading(other):
        return data, rival
    if not (names_rows(config) or other.holds_rows_out):
        raise UserError(f"{rival.name} reads rows in another way, and held none out. {_NEW_ROWS}")
    kind = data.kind if names_rows(config) else other.trained_by().rows
    theirs = rows_to_score(other, config, kind)
    known = (
        dict(zip(_keys(other, theirs, by_origin=names_rows(config)), theirs.rows, strict=True))
        if theirs.kind is data.kind
        else {}
    )
    shared = {at: known[key] for at, key in enumerate(_keys(run, data, by_origin=names_rows(config))) if key in known}
    if not shared:
        raise UserError(f"{rival.name} has another tokenizer, template or system prompt, and other rows. {_NEW_ROWS}")
    note = f"each run reads the rows in its own way, and {len(shared):,} of {len(data.rows):,} are the same to both"
    return replace(data.only(list(shared)), notes=(*data.notes, note)), replace(rival, own_rows=list(shared.values()))


def differences(run: FinishedRun, rival: Baseline) -> dict[str, list[Any]]:
    """Each setting that differs, with the rival's value and then the run's."""
    if isinstance(rival.source, BaseModel) or not (run.record.train_settings and rival.source.record.train_settings):
        return {}
    theirs, ours = map(_settings, (rival.source, run))
    pairs = {key: [theirs.get(key), ours.get(key)] for key in ours | theirs}
    return {key: pair for key, pair in pairs.items() if not is_same_setting(*pair)}


def _settings(run: FinishedRun) -> dict[str, Any]:
    settings = {key: value for key, value in run.record.flat_settings().items() if not key.startswith(_NOT_SETTINGS)}
    facts = {"recipe": run.recipe, "steps": run.summary.steps, "training rows": run.summary.train_rows}
    return facts | settings | flatten(run.record.own_plugins, "plugins.")


def _unseen(data: ScoredRows, *runs: FinishedRun) -> ScoredRows:
    from recipes.data.holdout import among

    kept, notes = list(range(len(data.rows))), [note for note in data.notes if "flatter" not in note]
    for run in runs:
        if (prompts := prompts_of(run)) is None or data.prompts is None:
            notes.append(f"the rows that {run.folder} was trained on are not known, so some of these may be among them")
        else:
            is_seen = among(data.prompts, prompts.seen.digests)
            kept = [at for at in kept if not is_seen[at]]
    if not kept:
        raise UserError(
            f"one run or the other was trained on each of these {len(data.rows):,} rows: {data.described}. {_NEW_ROWS} "
            "Runs on the same data, with the same dataset.seed, hold out the same rows."
        )
    if left_out := len(data.rows) - len(kept):
        notes.append(f"{left_out:,} of {len(data.rows):,} rows are left out, as one of the runs was trained on them")
    return replace(data.only(kept), seen=data.seen and 0, notes=tuple(notes))


def _reading(run: FinishedRun) -> list[Any]:
    tokenizer = run.tokens().tokenizer
    return [tokenizer.get_vocab(), tokenizer.chat_template, prompt_rules_of(run), run.dataset.max_pixels]


def _keys(run: FinishedRun, data: ScoredRows, *, by_origin: bool) -> list[tuple[Any, ...]]:
    """What tells a row from others, however it was tokenized: its prompt's digest, and the words of its replies.

    Two runs may put a prompt into different words, so rows of one file are told apart `by_origin` instead.
    """
    tokenizer = run.tokens().tokenizer

    def words(sequence: Row) -> str:
        learnt = [label for label in sequence["labels"] if label != NO_LOSS]
        return "".join(tokenizer.decode(learnt, skip_special_tokens=True).split())

    prompts = data.origins if by_origin or data.prompts is None else data.prompts.tolist()
    return [(prompt, *map(words, data.kind.sequences(row))) for prompt, row in zip(prompts, data.rows, strict=True)]


def _check_vocabulary(run: FinishedRun, name: str, model: BaseModel) -> None:
    ours, theirs = run.tokens().tokenizer.get_vocab(), _vocabulary_of(model, run.model.trust_remote_code)
    if any(ours.get(token) != number for token, number in theirs.items()):
        raise UserError(f"against={name} has another vocabulary than the run. Tune it too, and name that run.")
    fetch_weights(model.name, model.revision)


def _vocabulary_of(model: BaseModel, trusted: bool) -> dict[str, int]:
    from transformers import AutoTokenizer

    with reading_model(model.name, model.revision, has_own_code=trusted):
        return AutoTokenizer.from_pretrained(model.name, revision=model.revision, trust_remote_code=trusted).get_vocab()
