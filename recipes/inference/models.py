"""A run's model before and after training, loaded by plain transformers and PEFT."""

from __future__ import annotations

import dataclasses
import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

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
from recipes.inference.lean_lora import use_lean_forward
from recipes.inference.merging import merge_adapter_where_safe
from recipes.inference.packing import pack_linear_layers
from recipes.models.adapters import loadable_adapter
from recipes.models.decoding import varying_shapes
from recipes.models.hub import cache_only
from recipes.models.loading import load_model
from recipes.models.storage import Storage, dtype_of
from recipes.planning.batching import BatchLimit
from recipes.planning.inference import Devices, ModelSize, limit_in_host_memory, limit_on_gpu, limit_without_gpu
from recipes.run_folder.finished_run import FinishedRun, adapter_config, reading_saved_files
from recipes.run_folder.stored_adapter import with_saved_adapter
from recipes.system.memory import free_host_bytes

Side = Literal["base", "tuned"]
_MORE_MEMORY = "Spread it over several GPUs with parallel=split, or take the CPU with an empty CUDA_VISIBLE_DEVICES."


class Models:
    """The two sides of a run, each loaded on first use: the "base" model that it began from, and the "tuned" one.

    With an adapter, both sides share one copy of the base weights, unless `merges_into_a_copy` gives the tuned side
    its own with the adapter merged, which is faster. Sides that share nothing are in memory one at a time, unless
    `keeps_both` is set.
    """

    def __init__(
        self,
        run: FinishedRun,
        devices: Devices,
        storage: Storage,
        *,
        with_base: bool,
        keeps_both: bool = False,
        merges_into_a_copy: bool = False,
    ) -> None:
        self._run = run
        self.devices = devices
        self._storage = storage
        self._keeps_both = keeps_both
        self._shares_weights = run.adapter.shares_base_weights and not merges_into_a_copy
        self._sources = {"tuned": run.tuned_model}
        if with_base:
            self._sources["base"] = run.starting_model()
        self._loaded: dict[str, torch.nn.Module] = {}
        self.tokens = run.tokens()
        self.max_positions = self._sources["tuned"].max_positions
        self.vision: Vision | None = None

    def enable_vision(self) -> Vision:
        """Load the models with their vision tower from now on, and return the object that prepares their images."""
        if self.vision is None:
            self.vision = self._run.vision
            self.unload()
        return self.vision

    def add_base(self) -> None:
        """Make the "base" side available too. Raise a `UserError` if the model that the run began from is missing."""
        self._sources["base"] = self._run.starting_model()
        self.unload()  # a model that is loaded already may have its adapter merged

    def batch_limit(self, asked: int | None, *, without_gpu: int) -> BatchLimit:
        """Return how many prompts to answer at once: as `asked`, or else what the GPU holds, or else `without_gpu`."""
        if self.devices.placement.kind != "cuda":
            return limit_without_gpu(self.devices.placement, asked or without_gpu)
        return limit_on_gpu(self.devices, self._storage, self._size(), asked, without_gpu)

    def running_limit(self, asked: int | None, *, without_gpu: int) -> BatchLimit:
        """Return `batch_limit` for replies whose prompts are read one by one. Then only memory limits a CPU too."""
        if self.devices.placement.kind == "cuda":
            return self.batch_limit(asked, without_gpu=without_gpu)
        return limit_in_host_memory(free_host_bytes(), self._storage, self._size(), asked or without_gpu)

    def _size(self) -> ModelSize:
        """Return the size of all the weights that may be in memory at once."""
        size = ModelSize.of(self._sources["tuned"], self._storage, trusted=self._run.model.trust_remote_code)
        if self._keeps_both and not self._shares_weights:
            return dataclasses.replace(size, weight_bytes=2 * size.weight_bytes)
        return size

    def for_run(self, run: FinishedRun) -> Models:
        """Return the models of another run, on the same devices and in the same precision as these."""
        storage = dataclasses.replace(run.storage, precision=self._storage.precision)
        return Models(run, self.devices, storage, with_base=True)

    def for_model(self, source: BaseModel, quantizer: Quantizer | None = None) -> Models:
        """Return `Models` whose tuned side is `source`, loaded like this run's base model and with its tokenizer."""
        storage = dataclasses.replace(self._storage, quantizer=quantizer or self._storage.quantizer)
        other = Models(self._run, self.devices, storage, with_base=False)
        other._sources = {"tuned": source}
        other.max_positions = source.max_positions
        return other

    def unload(self) -> None:
        """Drop every loaded model, and free its memory."""
        self._loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()

    @contextmanager
    def using(self, side: Side) -> Iterator[torch.nn.Module]:
        """Yield the base or the tuned model, loading it if needed. Turn a lack of GPU memory into a `RunError`."""
        device = self._first_device
        try:
            with quiet_libraries(), varying_shapes(device), self._side(side) as model, _without_versions(device):
                yield model
        except torch.OutOfMemoryError as error:
            raise RunError(f"the GPU ran out of memory. {_MORE_MEMORY}") from error

    @property
    def _first_device(self) -> torch.device:
        """The first GPU that this process sees, or the placement's other kind of device, such as the CPU."""
        placement = self.devices.placement
        if placement.gpus:
            return torch.device("cuda", 0)
        return torch.device(placement.kind)

    def _side(self, side: Side) -> AbstractContextManager[torch.nn.Module]:
        """Return a context that yields one side's model."""
        if side == "base" and self._shares_weights:
            return self._as_base_model(self._model("tuned"))
        return nullcontext(self._model(side))

    @contextmanager
    def _as_base_model(self, model: PeftModel) -> Iterator[torch.nn.Module]:
        """Make the tuned model behave, during the block, like the model that the run began from.

        That disables the run's adapter. If the run continued an earlier run's adapter, it switches to that one instead.
        """
        if self._sources["base"].adapter is None:
            with model.disable_adapter():
                yield model
            return

        model.set_adapter("earlier")
        try:
            yield model.eval()
        finally:
            model.set_adapter("default")

    def _model(self, side: Side) -> torch.nn.Module:
        """Return that side's model. If it is not loaded, load it, and first drop the other unless both are kept."""
        if side not in self._loaded:
            if not self._keeps_both:
                self.unload()
            self._loaded[side] = self._load(self._sources[side])
        return self._loaded[side]

    def _load(self, source: BaseModel) -> torch.nn.Module:
        """Load a model for generation, with the run's added tokens and stop tokens, and with its adapter if any."""
        model = self._load_base_weights(source)
        self.tokens.grow_embeddings(model)
        self._storage.quantizer.mend(model, under_dora=self._run.adapter.name == "dora")
        # Drop the publisher's sampling and penalties, which would fill in for whatever a call leaves unset.
        model.generation_config = GenerationConfig(
            eos_token_id=self._run.stop_token_ids, pad_token_id=self.tokens.tokenizer.pad_token_id, use_cache=True
        )

        model = with_saved_adapter(model, source.adapter)
        also_serves_as_base = "base" in self._sources and self._shares_weights
        if also_serves_as_base:
            _add_earlier_adapter(model, self._sources["base"].adapter)
        elif source.adapter:
            merge_adapter_where_safe(model)
        pack_linear_layers(model)
        use_lean_forward(model)
        if len(self.devices.placement.gpus) > 1:
            # A head with added tokens bypasses the hook with which accelerate would move its input.
            model.get_output_embeddings().register_forward_pre_hook(_move_input_to_own_device)
        return model.eval()

    def _load_base_weights(self, source: BaseModel) -> Any:
        """Load the model without its adapter onto the devices. Raise a `UserError` if it does not fit the GPUs."""
        placement = self.devices.placement
        device_map: str | dict[str, int | str]
        if len(placement.gpus) > 1:
            device_map = "auto"
        elif placement.gpus:
            device_map = {"": 0}
        else:
            device_map = {"": placement.kind}
        if self.vision:
            source = dataclasses.replace(source, vision="attached")
        else:
            source = dataclasses.replace(source, vision="dropped")

        dtype = dtype_of(self._storage.precision)
        avoid_broken_triton(self._first_device)  # torch's own kernels then take its place, with the same result
        with reading_saved_files(source.name), _refusing_to_offload():
            model = load_model(
                source,
                revision=source.revision,
                trust_remote_code=self._run.model.trust_remote_code,
                dtype=dtype,
                device_map=device_map,
                **self._storage.quantizer.loading_arguments(dtype, self._storage.double_quant),
            )

        devices_used = set(getattr(model, "hf_device_map", {}).values())
        if placement.gpus and devices_used & {"cpu", "disk"}:
            raise UserError(f"the model does not fit the GPUs. {_MORE_MEMORY}")
        return model


def _add_earlier_adapter(model: PeftModel, folder: Path | None) -> None:
    """Load the adapter that a run continued, if there is one, beside the run's own and under the name "earlier"."""
    if folder is None:
        return
    saved = loadable_adapter(folder, lambda: model.get_input_embeddings().original_module.weight)
    with reading_saved_files(folder), cache_only(), saved as files, keeping_targets(), keeping_adapter_names():
        model.add_adapter("earlier", adapter_config(files))
        model.load_adapter(str(files), "earlier", torch_device="cpu")
    model.set_adapter("default")


def _without_versions(device: torch.device) -> AbstractContextManager[None]:
    """Return torch's inference mode for a CPU, which saves time. On a GPU, `to_device` needs tensors' versions."""
    if device.type == "cpu":
        return torch.inference_mode()
    return nullcontext()


def _move_input_to_own_device(head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Return the head's input on the device of the head's weights. This is a forward pre-hook."""
    return inputs[0].to(next(head.parameters()).device)


@contextmanager
def _refusing_to_offload() -> Iterator[None]:
    """Turn transformers' error about layers that would have to go to the CPU into a `UserError` with a fix."""
    try:
        yield
    except ValueError as error:
        if "dispatched on the CPU" in str(error):
            raise UserError(f"the model does not fit the GPUs. {_MORE_MEMORY}") from error
        raise


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the libraries' warnings and progress bars during the block.

    They are meant for a programmer, and would land in the middle of a reply.
    """
    previous_level = logging.root.manager.disable
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
        if had_progress_bars:
            transformers.logging.enable_progress_bar()
