"""An export from start to end: merge, check, convert to GGUF if asked, and only then move it to its destination."""

from __future__ import annotations

import dataclasses
import gc
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from recipes.compat.checks import check_libraries
from recipes.core.errors import UserError
from recipes.data.rules_of_run import schema_of
from recipes.export.card import model_card
from recipes.export.chat_template import tokens_to_export
from recipes.export.check import TOLERANCE, check_logits, check_prompts, probe_inputs
from recipes.export.destination import staging_folder
from recipes.export.gguf.exporting import GgufExport
from recipes.export.gguf.writing import GGUF_FILE
from recipes.export.lazy import LazyModel
from recipes.export.merge import write_merged
from recipes.export.options import SCHEMA_FILE, ExportOptions
from recipes.export.precision import export_precision
from recipes.export.vllm_parsers import parsers_of
from recipes.images.decoding import MAX_PIXELS
from recipes.images.vision import PROCESSOR_FILES, Vision
from recipes.inference.models import quiet_libraries
from recipes.inference.prompting import Prompter
from recipes.inference.responder import Responder
from recipes.models.base_model import resolve_model
from recipes.models.hub import fetch, folder_of_model
from recipes.models.loading import model_config
from recipes.models.storage import dtype_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun, saved_tokenizer
from recipes.run_folder.folder import CARD
from recipes.system.garbage import collect_as_usual
from recipes.terminal.console import warn

_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@quiet_libraries()
def export_run(run: FinishedRun, options: ExportOptions) -> dict[str, Any]:
    """Write the run's merged model to `options.to`, and return a report of its format, its precision and its checks.

    The model is written to a staging folder and read back from there. If it fails a check, nothing is kept.
    """
    check_libraries()
    collect_as_usual()
    tuned_model = run.tuned_model  # a damaged run is refused here, before any base model is downloaded
    run_tokens = run.tokens()
    storage = run.storage if options.dequantize else None
    starting_model = None
    if run.step and not run.adapter.enabled:  # a checkpoint lacks the towers that training did not load
        starting_model = run.starting_model()
    precision = export_precision(run, options.precision, storage)
    dtype = dtype_of(precision.value)
    trusted = run.model.trust_remote_code
    model = LazyModel(tuned_model, run_tokens, trusted=trusted, storage=storage, starting_model=starting_model)
    if type(model.model.config) is not type(model_config(tuned_model, trusted)):
        warn("the adapter was made on the language model alone, so the export is that model, and takes no images.")

    prompter = Responder(run, run.tokens().tokenizer).prompter
    tokens = tokens_to_export(run, run_tokens, prompter, options.format)
    gguf_export = None
    if options.format == "gguf":
        gguf_export = GgufExport(run, options, prompter, model.model.config, tokens)
    vision = run.vision if run.learnt_images else None
    probe_ids, probe_images = probe_inputs(tokens, vision)

    bytes_needed = sum(weight.numel() for weight in set(model.weights.values())) * dtype.itemsize
    if gguf_export:
        bytes_needed *= 2  # the GGUF file is made from a safetensors copy
    schema = schema_of(run)
    only_files = _files_to_keep(options, has_schema=schema is not None)

    with staging_folder(options.to, bytes_needed, only_files=only_files) as staging:
        merged_folder = staging
        if gguf_export:
            merged_folder = staging / "merged"
            merged_folder.mkdir()
        run_logits = model.logits([probe_ids], "asking the run", **probe_images)[0]
        share_kept = write_merged(model, merged_folder, dtype)
        if not run.adapter.enabled:
            share_kept = precision.share_kept
        del model
        gc.collect()

        _write_generation_config(run, merged_folder, sampling=options.sampling)
        _copy_publisher_files(run, merged_folder, staging)
        tokens.tokenizer.save_pretrained(merged_folder)
        if vision:
            vision.save(merged_folder)

        merged, export_logits = _read_back(run, merged_folder, tokens, prompter)
        report: dict[str, Any] = {
            "format": options.format,
            "precision": precision.value,
            "precision_reason": precision.reason,
            "merged_into": _merged_into(run, options),
            **check_logits(run_logits, export_logits, precision.value),
            "logit_tolerance": TOLERANCE[precision.value],
            "share_kept": share_kept,
            "schema": None,
            "vllm": None,
        }
        if schema is not None:
            schema_text = json.dumps(schema, indent=2, ensure_ascii=False)
            (staging / SCHEMA_FILE).write_text(schema_text + "\n", encoding="utf-8")
            report["schema"] = str(options.schema_file.resolve())
        if gguf_export:
            report |= gguf_export.write_and_check(merged, merged_folder, staging, precision.value)
        else:
            report["vllm"] = dataclasses.asdict(parsers_of(run, prompter))

        card = staging / CARD
        card.write_text(model_card(run, report, sampling=options.sampling), encoding="utf-8")
        for file in staging.iterdir():  # safetensors makes its files private, so a server's user could not read them
            shutil.copymode(card, file)
    return report


def _files_to_keep(options: ExportOptions, *, has_schema: bool) -> dict[str, Path] | None:
    """Return the paths of a single-file export and of its schema by their staged names, or None for a whole folder."""
    if not options.is_one_file:
        return None
    if has_schema:
        return {SCHEMA_FILE: options.schema_file, GGUF_FILE: options.to}
    return {GGUF_FILE: options.to}


def _read_back(
    run: FinishedRun, folder: Path, tokens: AddedTokens, run_prompter: Prompter
) -> tuple[LazyModel, torch.Tensor]:
    """Open the export in `folder` and check its chat template. Return its model, and its logits on the test prompt."""
    trusted = run.model.trust_remote_code
    source = resolve_model(run.model.model_copy(update={"name": str(folder), "revision": None}), allows_kernel=True)
    saved_tokens = dataclasses.replace(tokens, tokenizer=saved_tokenizer(folder, trusted))
    if not run.learnt_plain_text:
        check_prompts(run_prompter, saved_tokens.tokenizer)

    model = LazyModel(source, saved_tokens, trusted=trusted)
    vision = None
    if run.learnt_images:
        vision = Vision(source, saved_tokens.tokenizer, MAX_PIXELS, trusted=trusted)
    probe_ids, probe_images = probe_inputs(saved_tokens, vision)
    return model, model.logits([probe_ids], "checking the export", **probe_images)[0]


def _merged_into(run: FinishedRun, options: ExportOptions) -> str | None:
    """Return which base weights a quantized run's adapter is merged into, or None if the run was not quantized."""
    if not run.storage.quantizer.quantizes:
        return None
    if options.dequantize:
        return "dequantized"
    return "original"


def _write_generation_config(run: FinishedRun, folder: Path, *, sampling: bool) -> None:
    """Write generation_config.json for greedy replies without penalties, which is how the run is evaluated.

    With `sampling`, it has the base model's settings instead.
    """
    saved = run.generation_config
    if sampling:
        config = {key: value for key, value in saved.items() if key != "_from_model_config"}
    else:
        config = {key: saved[key] for key in _TOKEN_IDS if key in saved}
        config["do_sample"] = False
    config["use_cache"] = True
    (folder / "generation_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _copy_publisher_files(run: FinishedRun, model_folder: Path, licence_folder: Path) -> None:
    """Copy the model's own code and its processor's files to `model_folder`, and its licences to `licence_folder`."""
    if run.model.trust_remote_code:
        for code_file in folder_of_model(run.tuned_model).glob("*.py"):
            shutil.copyfile(code_file, model_folder / code_file.name)
    for names, target in ((_LICENCES, licence_folder), (PROCESSOR_FILES, model_folder)):
        for name in names:
            file = _base_model_file(run, name)
            if file:
                shutil.copyfile(file, target / file.name)


def _base_model_file(run: FinishedRun, name: str) -> Path | None:
    """Return the base model's file of that name, from the hub or from its folder, or None if there is none to be had.

    A link in a local folder counts as missing, since it could lead to a private file.
    """
    base_model = run.record.run.base_model
    revision = run.record.run.base_revision
    if revision:
        try:
            return fetch(base_model, name, revision, optional=True)
        except UserError:
            return None

    file = Path(run.moved_base or base_model, name)
    if file.is_file() and not file.is_symlink():
        return file
    return None
