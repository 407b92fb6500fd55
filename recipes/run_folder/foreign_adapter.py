"""An adapter that plain PEFT made, as `chat`, `evaluate` and `export` see it: a run of which nothing is recorded."""

from __future__ import annotations

import functools
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.compat.models import stored_quantization
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import Config, Precision, QuantizationConfig
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel, Recipe
from recipes.models.base_model import resolve_model
from recipes.models.hub import files_of, reading_model
from recipes.models.loading import model_config
from recipes.models.peft_folder import has_tokenizer, read_peft_folder
from recipes.models.prequantized import quantizer_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun, reading_result
from recipes.run_folder.migrate import migrated_record, migrated_summary
from recipes.run_folder.schema import FORMAT_VERSION, RunRecord

_PRECISIONS: dict[str, Precision] = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}


@dataclass(frozen=True)
class ForeignAdapter(FinishedRun):
    name: str  # its folder or hub id, as the user gave it

    def trained_by(self, named: str = "") -> Recipe:
        return find_recipe(named or DEFAULT_RECIPE)

    @property
    def learnt_plain_text(self) -> bool:
        return not self._tokenizer.chat_template

    @property
    def generation_config(self) -> dict[str, Any]:
        of_base: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            of_base = json.loads((files_of(self.tuned_model) / "generation_config.json").read_bytes())
        stops = (self._tokenizer.eos_token_id, *self.tuned_model.stop_token_ids)
        return of_base | {"eos_token_id": [stop for stop in dict.fromkeys(stops) if stop is not None]}

    @property
    def exports_to(self) -> Path:
        return self.folder if Path(self.name).is_dir() else Path(Path(self.name).name)

    def tokens(self) -> AddedTokens:
        return AddedTokens(self._tokenizer, (), self.stop_token_ids[0])

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        base, trusted = self.tuned_model, self.model.trust_remote_code
        source, revision = (
            (str(self.model_folder), None) if has_tokenizer(self.model_folder) else (base.name, base.revision)
        )
        with reading_result(source), reading_model(source, revision, has_own_code=trusted):
            tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trusted)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer


def open_foreign_adapter(
    name: str, folder: Path, moved: Path | None, defaults: Config, *, allows_code: bool
) -> ForeignAdapter:
    """It is used in the type that its base model is stored in."""
    adapter, model = read_peft_folder(
        folder, defaults.model.model_copy(update={"trust_remote_code": allows_code}), moved
    )
    base = resolve_model(model)
    config = model_config(base, allows_code)
    return ForeignAdapter(
        name=name,
        folder=Path(name) if Path(name).is_dir() else folder,
        model_folder=folder,
        record=_record_of_base(base),
        summary=migrated_summary({"status": "finished"}),
        model=model,
        dataset=defaults.dataset,
        adapter=adapter,
        precision=_PRECISIONS.get(str(config.dtype), "fp32"),
        quantization=QuantizationConfig(name=quantizer_of(stored_quantization(config)) or Quantizer.name),
        plugins=(),
        allows_code=allows_code,
        moved_base=None,
    )


def _record_of_base(base: BaseModel) -> RunRecord:
    """Return a record that names the base model, and has no training settings."""
    run = {
        "format_version": FORMAT_VERSION,
        "recipe": DEFAULT_RECIPE,
        "fingerprint": "",
        "result": {"model": base.digest},
        "steps": 0,
        "started_in": "",
        "data_fingerprint": "",
        "base_model": base.name,
        "base_revision": base.revision,
        "base_digest": base.digest,
    }
    return migrated_record({"run": run, "train": {}, "plugins": {}})
