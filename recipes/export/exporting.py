"""An export from start to end: merge, check, perhaps convert, and only then give it its name."""

from __future__ import annotations

import copy
import dataclasses
import gc
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.compat.checks import check_libraries
from recipes.core.errors import UserError
from recipes.data.tokenize.preamble import write_rules_into_template
from recipes.export.card import model_card
from recipes.export.check import TOLERANCE, check_prompts, checked_difference, probe
from recipes.export.destination import staged
from recipes.export.gguf.exporting import GgufExport
from recipes.export.gguf.writing import GGUF_FILE
from recipes.export.lazy import LazyModel
from recipes.export.merge import write_merged
from recipes.export.options import ExportOptions
from recipes.export.precision import export_precision
from recipes.images.decoding import MAX_PIXELS
from recipes.images.vision import PROCESSOR_FILES, Vision
from recipes.inference.models import quiet_libraries
from recipes.inference.responder import Responder
from recipes.models.base_model import resolve_model
from recipes.models.hub import fetch, files_of
from recipes.models.loading import model_config
from recipes.models.storage import dtype_of
from recipes.run_folder.finished_run import FinishedRun, saved_tokenizer
from recipes.run_folder.folder import CARD
from recipes.system.garbage import collect_as_usual
from recipes.terminal.console import warn

_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@quiet_libraries()
def export_run(run: FinishedRun, order: ExportOptions) -> dict[str, Any]:
    check_libraries()
    collect_as_usual()
    source, tokens, trusted = run.tuned_model, run.tokens(), run.model.trust_remote_code
    began_as = run.starting_model() if run.step and not run.adapter.enabled else None
    storage = run.storage if order.dequantizes else None
    precision = export_precision(run, order.precision, storage)
    lazy = LazyModel(source, tokens, trusted=trusted, storage=storage, began_as=began_as)
    if type(lazy.model.config) is not type(model_config(source, trusted)):
        warn("the adapter was made on the language model alone, so the export is that model, and takes no images.")
    tokens = dataclasses.replace(tokens, tokenizer=copy.deepcopy(tokens.tokenizer))
    responder = Responder(run, run.tokens().tokenizer)
    write_rules_into_template(responder.prompter.rules, tokens.tokenizer)
    gguf = GgufExport(run, order, responder.prompter, lazy.model.config, tokens) if order.format == "gguf" else None
    dtype, vision = dtype_of(precision.value), run.vision if run.learnt_images else None
    ids, images = probe(tokens, vision)
    size = sum(weight.numel() for weight in set(lazy.weights.values())) * dtype.itemsize * (2 if gguf else 1)

    with staged(order.to, size, only=GGUF_FILE if order.is_one_file else None) as staging:
        folder = staging / "merged" if gguf else staging
        folder.mkdir(exist_ok=True)
        of_run = lazy.logits([ids], "asking the run", **images)[0]
        share_kept = write_merged(lazy, folder, dtype)
        del lazy
        gc.collect()
        _write_the_rest(run, order, files_of(source), folder, staging)
        tokens.tokenizer.save_pretrained(folder)
        if vision:
            vision.save(folder)

        exported = resolve_model(
            run.model.model_copy(update={"name": str(folder), "revision": None}), allows_kernel=True
        )
        reread = dataclasses.replace(tokens, tokenizer=saved_tokenizer(folder, trusted))
        if not run.learnt_plain_text:
            check_prompts(responder.prompter, reread.tokenizer)
        merged = LazyModel(exported, reread, trusted=trusted)
        ids, images = probe(reread, vision and Vision(exported, reread.tokenizer, MAX_PIXELS, trusted=trusted))
        of_export = merged.logits([ids], "checking the export", **images)[0]
        facts = {
            "format": order.format,
            "precision": precision.value,
            "precision_reason": precision.reason,
            "merged_into": _merged_into(run, order),
            **checked_difference(of_run, of_export, precision.value),
            "logit_tolerance": TOLERANCE[precision.value],
            "share_kept": share_kept if run.adapter.enabled else precision.share_kept,
        }
        if gguf:
            facts |= gguf.finish(merged, folder, staging, precision.value)
        (staging / CARD).write_text(model_card(run, facts), encoding="utf-8")
        for file in staging.iterdir():  # safetensors would keep a server's user from reading them
            shutil.copymode(staging / CARD, file)
    return facts


def _merged_into(run: FinishedRun, order: ExportOptions) -> str | None:
    """Which of a quantized run's base weights the adapter goes into."""
    if not run.storage.quantizer.quantizes:
        return None
    if order.dequantizes:
        return "dequantized"
    return "original"


def _generation_config(run: FinishedRun, *, samples: bool) -> dict[str, Any]:
    """Greedy and without penalties, as the run is evaluated. With `samples`, the base model's settings instead."""
    config = {key: value for key, value in run.generation_config.items() if key != "_from_model_config"}
    if not samples:
        config = {key: config[key] for key in _TOKEN_IDS if key in config} | {"do_sample": False}
    return config | {"use_cache": True}


def _write_the_rest(run: FinishedRun, order: ExportOptions, source: Path, folder: Path, beside_card: Path) -> None:
    generation = _generation_config(run, samples=order.samples)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")
    for file in source.glob("*.py") if run.model.trust_remote_code else ():
        shutil.copyfile(file, folder / file.name)
    for names, to in ((_LICENCES, beside_card), (PROCESSOR_FILES, folder)):
        for file in filter(None, (_of_the_publisher(run, name) for name in names)):
            shutil.copyfile(file, to / file.name)


def _of_the_publisher(run: FinishedRun, name: str) -> Path | None:
    base, revision = run.record.run.base_model, run.record.run.base_revision
    if revision:
        with suppress(UserError):
            return fetch(base, name, revision, optional=True)
    file = Path(run.moved_base or base, name)
    return file if not revision and file.is_file() and not file.is_symlink() else None
