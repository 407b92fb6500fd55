"""The model card. It may be published, so it names no folder of this machine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
import yaml

from recipes.data.examples import Chat
from recipes.data.rules_of_run import classes_of, prompt_of_several_columns, prompt_rules_of
from recipes.run_folder.durable import write_whole
from recipes.run_folder.failure import failure_in
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import CARD, short_name
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.metric_names import SCORES
from recipes.run_folder.opening import open_run
from recipes.terminal.console import spelt_out


def write_card(folder: Path) -> None:
    """Of the model in a run's own folder."""
    run = open_run({"run": str(folder), "base": "", "allow_code": "true"})  # nothing of it is loaded
    write_whole(run.model_folder / CARD, model_card(run, {"format": "adapter" if run.adapter.enabled else "whole"}))


def model_card(run: FinishedRun, facts: Mapping[str, object]) -> str:
    """`facts` has the `format`, and of an export what its check found."""
    record, is_ours = run.record.run, not isinstance(run, ForeignAdapter)
    on_hub = {"base_model": record.base_model} if record.base_revision else {}
    data = {"datasets": [run.dataset.path]} if run.dataset.revision else {}
    library = {"gguf": "gguf", "adapter": "peft"}.get(str(facts["format"]), "transformers")
    header = {**on_hub, **data, "library_name": library, "pipeline_tag": "text-generation"}
    rules = prompt_rules_of(run)
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["code"] = _code
    template = environment.from_string(Path(__file__).with_name("card.jinja").read_text(encoding="utf-8"))
    return template.render(
        header=yaml.safe_dump(header | {"tags": ["tunewright", *[run.recipe] * is_ours]}, sort_keys=False),
        run=run,
        is_ours=is_ours,
        base=run.base_name,
        earlier=short_name(run.model.name) if run.record.starting_adapter_digest else None,
        data=run.dataset.path if data else short_name(run.dataset.path or ""),
        rules=rules,
        classes=classes_of(run),
        failure=failure_in(run.folder),
        several_columns=prompt_of_several_columns(run),
        chat=repr(rules.applied(Chat([{"role": "user", "content": "Hello!"}])).messages),
        scores=SCORES.values(),
        has_no_margin=run.summary.margins_near_zero,
        **facts,
    )


def _code(text: object) -> str:
    """Markdown's inline code, which no backtick or line break of the text can end."""
    line = spelt_out(re.sub(r"[ \t\r\n]+", " ", str(text)).strip(" "))
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
