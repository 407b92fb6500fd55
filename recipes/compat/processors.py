"""A model's processor for images alone, and what its image processor calls the bound on their size."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

_USUAL_TOKENS = 1280  # of an image that a model takes at its own size; Qwen's own examples allow as many


def image_only_processor(folder: Path, config: Any, tokenizer: Any) -> Any:
    """Pillow resizes, whether or not torchvision is there, so every machine gets the same pixels.

    transformers would not build a processor without its parts for video and sound, which need torchvision and others.
    """
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    stored = (
        transformers.ProcessorMixin.get_processor_dict,
        transformers.ImageProcessingMixin.get_image_processor_dict,
    )
    named = next(filter(None, (read(str(folder))[0].get("processor_class") for read in stored)), "")
    usual = getattr(transformers, named, None) or transformers.PROCESSOR_MAPPING[type(config)]

    class ForImages(usual):  # type: ignore[misc,valid-type]
        def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
            pass

    parts: dict[str, Any] = dict.fromkeys(usual.get_attributes(), False)  # it would load one that is None
    parts |= {"tokenizer": tokenizer, "image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil")}
    ForImages.__name__ = usual.__name__
    return ForImages.from_pretrained(folder, **parts)


def bound_pixels(processor: Any, most: int | None) -> bool:
    """In an image processor's own settings, which are saved with the model. Returns whether it has such a one."""
    size = processor.size
    if getattr(processor, "merge_size", None) and size.longest_edge and size.shortest_edge:  # which are areas here
        size.longest_edge = min(
            size.longest_edge, most or _USUAL_TOKENS * (processor.patch_size * processor.merge_size) ** 2
        )
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
    elif size and size.longest_edge and not size.shortest_edge:
        tile = (getattr(processor, "max_image_size", None) or {}).get("longest_edge", 1)
        size.longest_edge = min(size.longest_edge, max(tile, math.isqrt(most) // tile * tile) if most else math.inf)
    elif size and size.height and getattr(processor, "max_patches", None):
        processor.max_patches = min(
            processor.max_patches, max(1, most // (size.height * size.width)) if most else math.inf
        )
    else:
        return False
    return True
