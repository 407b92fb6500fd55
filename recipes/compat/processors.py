"""Loads a vision model's processor for images alone, and limits the size to which it scales them."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

_DEFAULT_IMAGE_TOKENS = 1280  # for a model that takes an image at its own size; Qwen's own examples allow as many


def image_only_processor(folder: Path, config: Any, tokenizer: Any) -> Any:
    """Load the model's processor with its tokenizer and image processor, but without its parts for video and sound.

    transformers would insist on those parts, which need torchvision and other libraries. Images are resized by Pillow,
    whether or not torchvision is installed, so that every machine gets the same pixels.
    """
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor_class = _processor_class(folder, config)

    class ForImages(processor_class):  # type: ignore[misc,valid-type]
        def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
            """Accept anything as a part of the processor, so that the unwanted parts can be False."""

    # transformers would load a part that is None.
    parts: dict[str, Any] = dict.fromkeys(processor_class.get_attributes(), False)
    parts["tokenizer"] = tokenizer
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
    ForImages.__name__ = processor_class.__name__
    return ForImages.from_pretrained(folder, **parts)


def _processor_class(folder: Path, config: Any) -> Any:
    """Return the processor class that the model's files name, or else the usual one for its family."""
    import transformers

    settings, _ = transformers.ProcessorMixin.get_processor_dict(str(folder))
    if not settings.get("processor_class"):
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(str(folder))
    name = settings.get("processor_class") or ""
    return getattr(transformers, name, None) or transformers.PROCESSOR_MAPPING[type(config)]


def bound_pixels(processor: Any, most: int | None) -> bool:
    """Lower an image processor's own size limit, so that an image has at most `most` pixels.

    The limit is saved with the model. Return False if the processor has no setting of a known kind for it.
    """
    size = processor.size
    if getattr(processor, "merge_size", None) and size.longest_edge and size.shortest_edge:
        _bound_area(processor, most)
    elif size and size.longest_edge and not size.shortest_edge:
        _bound_longest_edge(processor, most)
    elif size and size.height and getattr(processor, "max_patches", None):
        _bound_patch_count(processor, most)
    else:
        return False
    return True


def _bound_area(processor: Any, most_pixels: int | None) -> None:
    """Limit a processor like Qwen's, whose `longest_edge` and `shortest_edge` are really areas in pixels."""
    if not most_pixels:
        pixels_per_token = (processor.patch_size * processor.merge_size) ** 2
        most_pixels = _DEFAULT_IMAGE_TOKENS * pixels_per_token
    size = processor.size
    size.longest_edge = min(size.longest_edge, most_pixels)
    size.shortest_edge = min(size.shortest_edge, size.longest_edge)


def _bound_longest_edge(processor: Any, most_pixels: int | None) -> None:
    """Limit a processor that scales an image's longest edge, to a whole number of its tiles and at least one."""
    tile_size = getattr(processor, "max_image_size", None) or {}
    tile_edge = tile_size.get("longest_edge", 1)
    limit = math.inf
    if most_pixels:
        limit = max(tile_edge, math.isqrt(most_pixels) // tile_edge * tile_edge)
    processor.size.longest_edge = min(processor.size.longest_edge, limit)


def _bound_patch_count(processor: Any, most_pixels: int | None) -> None:
    """Limit a processor that cuts an image into patches of a fixed size, to at least one patch."""
    limit = math.inf
    if most_pixels:
        limit = max(1, most_pixels // (processor.size.height * processor.size.width))
    processor.max_patches = min(processor.max_patches, limit)
