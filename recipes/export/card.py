"""The model card. It may be published, so it names no folder of this machine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
import yaml

from recipes.data.examples import Chat
from recipes.data.rules_of_run import classes_of, prompt_of_several_columns, prompt_rules_of
from recipes.export import commands
from recipes.export.options import SCHEMA_FILE
from recipes.models.loading import auto_class, model_config
from recipes.run_folder.durable import write_whole
from recipes.run_folder.failure import failure_in
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import CARD, short_name
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.metric_names import SCORES
from recipes.run_folder.opening import open_run
from recipes.terminal.console import escape_control_characters

_LIBRARY_BY_FORMAT = {"gguf": "gguf", "adapter": "peft"}  # any other format is for transformers


def write_card(folder: Path) -> None:
    """Write the model card (README.md) beside the model that the run in `folder` saved."""
    run = open_run({"run": str(folder), "base": "", "allow_code": "true"})  # its training has run that code
    saved_as = "adapter" if run.adapter.enabled else "whole"
    write_whole(run.model_folder / CARD, model_card(run, {"format": saved_as}))


def model_card(run: FinishedRun, report: Mapping[str, object], *, sampling: bool = False) -> str:
    """Return the Markdown of the run's model card, rendered from card.jinja.

    `report` holds the model's `format`. For an export, it also holds the results of the export's checks.
    `sampling` says whether an export keeps the base model's sampling settings.
    """
    is_ours = not isinstance(run, ForeignAdapter)
    rules = prompt_rules_of(run)
    earlier_run = None
    if run.record.starting_adapter_digest:
        earlier_run = short_name(run.model.name)
    dataset_name = run.dataset.path
    if not run.dataset.revision:  # the data is local, and its path must not be published
        dataset_name = short_name(run.dataset.path or "")
    example_chat = rules.applied(Chat([{"role": "user", "content": "YOUR PROMPT"}]))

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["code"] = _inline_code
    template = environment.from_string(Path(__file__).with_name("card.jinja").read_text(encoding="utf-8"))
    return template.render(
        header=_yaml_header(run, str(report["format"]), is_ours=is_ours),
        run=run,
        is_ours=is_ours,
        base=run.base_name,
        earlier=earlier_run,
        data=dataset_name,
        rules=rules,
        classes=classes_of(run),
        failure=failure_in(run.folder),
        several_columns=prompt_of_several_columns(run),
        chat=repr(example_chat.messages),
        scores=SCORES.values(),
        has_no_margin=run.summary.margins_near_zero,
        adapts_multimodal_model=report["format"] == "adapter" and _is_multimodal(run),
        packages=_packages_for_snippet(run, str(report["format"])),
        **_commands(run, report, sampling=sampling),
        **report,
    )


def _commands(run: FinishedRun, report: Mapping[str, object], *, sampling: bool) -> dict[str, list[str]]:
    """Return the card's `server_commands`, and the `schema_requests` that send the schema to those servers."""
    schema_file = Path(SCHEMA_FILE)
    servers = []
    requests = []
    if report["format"] == "gguf":
        servers = commands.gguf_commands(Path("model.gguf"), Path("Modelfile"))
        requests = [
            commands.openai_request(schema_file, commands.LLAMA_SERVER_PORT),
            commands.ollama_request(schema_file),
        ]
    elif report.get("vllm"):
        servers = [commands.vllm_command("FOLDER_OR_HUB_ID", run, report, sampling=sampling)]
        requests = [commands.openai_request(schema_file, commands.VLLM_PORT)]
    return {"server_commands": servers, "schema_requests": requests}


def _is_multimodal(run: FinishedRun) -> bool:
    """Return whether the run's model is loaded as one for images and text, as many are that learn only text."""
    source = run.tuned_model
    config = model_config(source, run.model.trust_remote_code)
    return auto_class(config, source).__name__ == "AutoModelForImageTextToText"


def _packages_for_snippet(run: FinishedRun, file_format: str) -> list[str]:
    """Return the packages that the card's Python code needs."""
    packages = ["torch", "transformers"]
    if file_format == "adapter":
        packages.append("peft")
    if run.learnt_images:
        packages += ["pillow", "torchvision"]
    return packages


def _yaml_header(run: FinishedRun, file_format: str, *, is_ours: bool) -> str:
    """Return the card's metadata for the hub. It names the base model and the dataset only if they are on the hub."""
    header: dict[str, object] = {}
    if run.record.run.base_revision:
        header["base_model"] = run.record.run.base_model
    if run.dataset.revision:
        header["datasets"] = [run.dataset.path]
    header["library_name"] = _LIBRARY_BY_FORMAT.get(file_format, "transformers")
    header["pipeline_tag"] = "image-text-to-text" if run.learnt_images else "text-generation"

    tags = ["tunewright"]
    if is_ours:
        tags.append(run.recipe)
    header["tags"] = tags
    return yaml.safe_dump(header, sort_keys=False)


def _inline_code(text: object) -> str:
    """Return the text as Markdown's inline code, fenced so that no backtick or line break in the text can end it."""
    line = escape_control_characters(re.sub(r"[ \t\r\n]+", " ", str(text)).strip(" "))
    if "`" not in line:
        return f"`{line}`"
    longest_run = max(len(backticks) for backticks in re.findall("`+", line))
    fence = "`" * (longest_run + 1)
    return f"{fence} {line} {fence}"
