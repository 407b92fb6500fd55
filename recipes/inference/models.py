"""A run's model before and after training, loaded by plain transformers and PEFT."""

from __future__ import annotations

import dataclasses
import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import transformers
from peft import PeftModel
from transformers import GenerationConfig

from recipes.compat.patching import keeping_adapter_names, keeping_targets
from recipes.compat.triton import avoid_broken_triton
from recipes.core.errors import RunError, UserError
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel
from recipes.images.vision import Vision
from recipes.inference.merging import merge_where_it_survives
from recipes.models.adapters import loadable
from recipes.models.decoding import varying_shapes
from recipes.models.hub import cache_only
from recipes.models.loading import load_model
from recipes.models.storage import Storage, dtype_of
from recipes.planning.batching import BatchLimit
from recipes.planning.inference import Devices, ModelSize, limit_on_gpu, limit_without_gpu
from recipes.run_folder.finished_run import FinishedRun, adapter_config, reading_result
from recipes.run_folder.stored_adapter import with_adapter

Side = Literal["base", "tuned"]
_MORE_MEMORY = "Spread it over several GPUs with parallel=split, or take the CPU with an empty CUDA_VISIBLE_DEVICES."


class Models:
    """An adapter's two sides share their base weights. Otherwise one is loaded at a time, unless both are kept."""

    def __init__(
        self, run: FinishedRun, devices: Devices, storage: Storage, *, with_base: bool, keeps_both: bool = False
    ) -> None:
        self._run, self.devices, self._storage, self._keeps_both = run, devices, storage, keeps_both
        self._sources = {"tuned": run.tuned_model} | ({"base": run.starting_model()} if with_base else {})
        self._loaded: dict[str, torch.nn.Module] = {}
        self.tokens = run.tokens()
        self.max_positions = self._sources["tuned"].max_positions
        self.vision: Vision | None = None

    def take_images(self) -> Vision:
        """From now on the models are loaded with their vision tower."""
        if self.vision is None:
            self.vision = self._run.vision
            self.unload()
        return self.vision

    def add_base(self) -> None:
        self._sources["base"] = self._run.starting_model()
        self.unload()  # a model that is loaded already may have its adapter merged

    def batch_limit(self, asked: int | None, *, without_gpu: int) -> BatchLimit:
        """How many prompts to answer at once: as `asked`, or else what the GPU holds, or else `without_gpu`."""
        if self.devices.placement.kind != "cuda":
            return limit_without_gpu(self.devices.placement, asked or without_gpu)
        size = ModelSize.of(self._sources["tuned"], self._storage, trusted=self._run.model.trust_remote_code)
        return limit_on_gpu(self.devices, self._storage, size, asked, without_gpu)

    def of_run(self, run: FinishedRun) -> Models:
        """Another run's, on these devices and in this precision."""
        storage = dataclasses.replace(run.storage, precision=self._storage.precision)
        return Models(run, self.devices, storage, with_base=True)

    def of_model(self, source: BaseModel, quantizer: Quantizer | None = None) -> Models:
        """Whose tuned side is that model, loaded as this run's base is and with this run's tokenizer."""
        storage = dataclasses.replace(self._storage, quantizer=quantizer or self._storage.quantizer)
        other = Models(self._run, self.devices, storage, with_base=False)
        other._sources, other.max_positions = {"tuned": source}, source.max_positions
        return other

    def unload(self) -> None:
        self._loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()

    @contextmanager
    def using(self, side: Side) -> Iterator[torch.nn.Module]:
        try:
            with quiet_libraries(), varying_shapes(self._first_device):
                if side == "tuned" or not self._run.adapter.shares_base_weights:
                    yield self._model(side)
                else:
                    with self._as_it_began(self._model("tuned")) as model:
                        yield model
        except torch.OutOfMemoryError as error:
            raise RunError(f"the GPU ran out of memory. {_MORE_MEMORY}") from error

    @property
    def _first_device(self) -> torch.device:
        placement = self.devices.placement
        if placement.gpus:
            return torch.device("cuda", 0)
        return torch.device(placement.kind)

    @contextmanager
    def _as_it_began(self, model: PeftModel) -> Iterator[torch.nn.Module]:
        if (earlier := self._sources["base"].adapter) is None:
            with model.disable_adapter():
                yield model
            return
        if "earlier" not in model.peft_config:
            frozen = loadable(earlier, lambda: model.get_input_embeddings().original_module.weight)
            with reading_result(earlier), cache_only(), frozen as files, keeping_targets(), keeping_adapter_names():
                model.add_adapter("earlier", adapter_config(files))
                model.load_adapter(str(files), "earlier", torch_device="cpu")
        model.set_adapter("earlier")
        try:
            yield model.eval()
        finally:
            model.set_adapter("default")

    def _model(self, side: Side) -> torch.nn.Module:
        if side not in self._loaded:
            if not self._keeps_both:
                self.unload()
            self._loaded[side] = self._load(self._sources[side])
        return self._loaded[side]

    def _load(self, source: BaseModel) -> torch.nn.Module:
        placement, quantizer, dtype = self.devices.placement, self._storage.quantizer, dtype_of(self._storage.precision)
        avoid_broken_triton(self._first_device)  # torch's own kernels then take its place, with the same result
        with reading_result(source.name), _refusing_to_offload():
            model = load_model(
                dataclasses.replace(source, vision="attached" if self.vision else "dropped"),
                revision=source.revision,
                trust_remote_code=self._run.model.trust_remote_code,
                dtype=dtype,
                device_map="auto" if placement.gpus[1:] else {"": 0 if placement.gpus else placement.kind},
                **quantizer.loading_arguments(dtype, self._storage.double_quant),
            )
        if placement.gpus and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
            raise UserError(f"the model does not fit the GPUs. {_MORE_MEMORY}")
        self.tokens.grow_embeddings(model)
        quantizer.mend(model, under_dora=self._run.adapter.name == "dora")
        # Without the publisher's sampling and penalties, which would fill in for whatever a call leaves unset.
        model.generation_config = GenerationConfig(
            eos_token_id=self._run.stop_token_ids, pad_token_id=self.tokens.tokenizer.pad_token_id, use_cache=True
        )
        model = with_adapter(model, source.adapter)
        is_also_the_base = "base" in self._sources and self._run.adapter.shares_base_weights
        if source.adapter and not is_also_the_base:
            merge_where_it_survives(model)
        if placement.gpus[1:]:  # a head with added tokens passes by the hook through which accelerate would do this
            model.get_output_embeddings().register_forward_pre_hook(_to_own_device)
        return model.eval()


def _to_own_device(head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].to(next(head.parameters()).device)


@contextmanager
def _refusing_to_offload() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "dispatched on the CPU" in str(error):
            raise UserError(f"the model does not fit the GPUs. {_MORE_MEMORY}") from error
        raise


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Their bars and advice are for a programmer, and would land in the middle of a reply."""
    disabled, has_bars = logging.root.manager.disable, transformers.logging.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        if has_bars:
            transformers.logging.enable_progress_bar()
