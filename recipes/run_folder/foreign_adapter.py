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
from recipes.models.hub import folder_of_model, reading_model
from recipes.models.loading import model_config
from recipes.models.peft_folder import has_tokenizer, read_peft_folder
from recipes.models.prequantized import quantizer_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun, reading_saved_files
from recipes.run_folder.migrate import migrated_record, migrated_summary
from recipes.run_folder.schema import FORMAT_VERSION, RunRecord

_PRECISIONS: dict[str, Precision] = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}


@dataclass(frozen=True)
class ForeignAdapter(FinishedRun):
    """An adapter that no run of ours made. Its base model supplies whatever a run would have saved or recorded."""

    name: str  # its folder or hub id, as the user gave it

    def trained_by(self, named: str = "") -> Recipe:
        """Return the recipe that the command names, or else the default one, since the adapter does not tell."""
        return find_recipe(named or DEFAULT_RECIPE)

    @property
    def learnt_plain_text(self) -> bool:
        return not self._tokenizer.chat_template

    @property
    def generation_config(self) -> dict[str, Any]:
        """The base model's generation config, in which the tokenizer's end token comes first among the stop tokens."""
        of_base: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            of_base = json.loads((folder_of_model(self.tuned_model) / "generation_config.json").read_bytes())
        stops = (self._tokenizer.eos_token_id, *self.tuned_model.stop_token_ids)
        return of_base | {"eos_token_id": [stop for stop in dict.fromkeys(stops) if stop is not None]}

    @property
    def exports_to(self) -> Path:
        """The adapter's own folder, or for a hub id, a folder of its name in the working folder."""
        if Path(self.name).is_dir():
            return self.folder
        return Path(Path(self.name).name)

    def tokens(self) -> AddedTokens:
        """Load the tokenizer, and return it with no added tokens."""
        return AddedTokens(self._tokenizer, (), self.stop_token_ids[0])

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer that was saved with the adapter, or else the base model's."""
        from transformers import AutoTokenizer

        source = self.tuned_model.name
        revision = self.tuned_model.revision
        if has_tokenizer(self.model_folder):
            source = str(self.model_folder)
            revision = None

        trusted = self.model.trust_remote_code
        with reading_saved_files(source), reading_model(source, revision, has_own_code=trusted):
            tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trusted)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer


def open_foreign_adapter(
    name: str, folder: Path, moved_base: Path | None, defaults: Config, *, allows_code: bool
) -> ForeignAdapter:
    """Open the PEFT adapter in `folder`, which the user called `name`, as if it were a finished run.

    It is used in the precision and the quantization that its base model is stored in.
    """
    model_settings = defaults.model.model_copy(update={"trust_remote_code": allows_code})
    adapter, model = read_peft_folder(folder, model_settings, moved_base)
    base = resolve_model(model)
    base_config = model_config(base, allows_code)
    quantization = quantizer_of(stored_quantization(base_config)) or Quantizer.name
    shown_folder = Path(name) if Path(name).is_dir() else folder

    return ForeignAdapter(
        name=name,
        folder=shown_folder,
        model_folder=folder,
        record=_record_of_base(base),
        summary=migrated_summary({"status": "finished"}),
        model=model,
        dataset=defaults.dataset,
        adapter=adapter,
        precision=_PRECISIONS.get(str(base_config.dtype), "fp32"),
        quantization=QuantizationConfig(name=quantization),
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
