"""Where a run came from, and the user's labels for it: its command, commit, experiment, tags and notes.

All of this is in the `run` section of config.yaml. None of it is part of the fingerprint.
"""

from __future__ import annotations

import stat
from pathlib import Path
from typing import Any

import yaml

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import Recipe, Run
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import CONFIG, RECORD_ERRORS, has_steps, load_yaml, read_record, reading_record
from recipes.run_folder.git_state import read_git_state
from recipes.run_folder.schema import Invocation, RunOutline, RunRecord
from recipes.system.permissions import keep_as_private_as, restoring_umask
from recipes.system.secrets import hide_in_typed_text, secrets_in
from recipes.terminal.console import command_line


def with_provenance(record: RunRecord, run: Run) -> RunRecord:
    """Return the record with the command and the commit that start this run, and with its experiment and labels.

    A run that is continued keeps those that it began with, apart from any labels that the command gives. The command
    and the commit are then added to `continued_by`, if either differs from the last.
    """
    config = run.config
    invocation = _current_invocation(run.recipe, config)
    earlier = _run_that_is_continued(run, record)
    if earlier is None:
        return record.with_run_fields(**invocation.model_dump(), experiment=config.experiment, **_labels(config))

    first = Invocation.model_validate(earlier.model_dump())
    continued_by = list(earlier.continued_by)
    if invocation != [first, *continued_by][-1]:
        continued_by.append(invocation)

    fields = earlier.model_dump(include={*Invocation.model_fields, "experiment", "tags", "notes"})
    fields |= _given_labels(config)
    if continued_by:
        fields["continued_by"] = [later.model_dump() for later in continued_by]
    if earlier.swept and not record.run.swept:  # a job that is continued on its own is still a job of its sweep
        fields["swept"] = earlier.swept
    if earlier.ends_a_search:
        fields["ends_a_search"] = True
    return record.with_run_fields(**fields)


def relabel(folder: Path, config: Config) -> dict[str, Any]:
    """Write the tags and notes that the command gives into a finished run's config.yaml. Return those that changed.

    Nothing else in the file changes, so the run of an earlier release is not migrated.
    """
    labels = _given_labels(config)
    if not labels:
        return {}

    file = folder / CONFIG
    with reading_record(folder):
        outline = read_record(folder).run
    changed = {name: value for name, value in labels.items() if value != getattr(outline, name)}
    if not changed:
        return {}

    stored = load_yaml(file.read_text(encoding="utf-8"))
    stored["run"].update(changed)
    try:
        mode = stat.S_IMODE(file.stat().st_mode)
        with restoring_umask():
            keep_as_private_as([file])
            write_whole(file, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))
        file.chmod(mode)
    except OSError as error:
        raise UserError(
            f"the run in {folder} has finished, and keeps its old {' and '.join(changed)}: {CONFIG} cannot be written "
            f"({error.strerror}). Make the folder writable, and run this again."
        ) from None
    return changed


def _current_invocation(recipe: Recipe, config: Config) -> Invocation:
    """Return this command, without its secrets, and the state of the repository that it was started in."""
    arguments = [_safe_to_store(argument, config) for argument in config.arguments]
    git = read_git_state()
    return Invocation(
        command=command_line(recipe.command, *arguments), commit=git.commit, uncommitted_changes=git.uncommitted_changes
    )


def _run_that_is_continued(run: Run, record: RunRecord) -> RunOutline | None:
    """Return the outline of the run in this run's folder, unless there is none or this run would take its place."""
    if run.config.fresh:
        return None
    try:
        earlier = read_record(run.folder).run
        if run.config.resume or earlier.fingerprint == record.run.fingerprint or has_steps(run.folder):
            return earlier
    except (OSError, *RECORD_ERRORS):  # the folder is free, or else it is refused when the run claims it
        pass
    return None


def _labels(config: Config) -> dict[str, Any]:
    """Return the config's `tags` and `notes` without their secrets. A tag that is given twice counts once."""
    tags = list(dict.fromkeys(_safe_to_store(tag, config) for tag in config.tags))
    notes = _safe_to_store(config.notes, config) if config.notes else None
    return {"tags": tags, "notes": notes}


def _given_labels(config: Config) -> dict[str, Any]:
    """Return the labels that replace those of a run which exists. `tags=[]` and `notes=null` remove them.

    Labels from the user's config files count too, but not under `resume=`, which takes its settings from the run.
    """
    given = {}
    for name, value in _labels(config).items():
        if name in config.given or (value and not config.resume):
            given[name] = value
    return given


def _safe_to_store(text: str, config: Config) -> str:
    """Return the user's text with its secrets hidden, and with any bytes that were not valid UTF-8 spelt out."""
    hidden = hide_in_typed_text(text, secrets_in(config.model_dump()))
    return hidden.encode(errors="backslashreplace").decode()
