"""A model's own processor: the tokens that stand for an image, and the tensors that go with them."""

from __future__ import annotations

import copy
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.compat.processors import bound_pixels, image_only_processor
from recipes.core.errors import UserError, first_line
from recipes.core.run import BaseModel
from recipes.images.decoding import as_png
from recipes.images.locator import pixels_of
from recipes.images.references import BadImage, Image
from recipes.images.sources import ImageReader
from recipes.models.hub import fetch, files_of
from recipes.models.loading import model_config

if TYPE_CHECKING:
    from torch import Tensor

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # each is 1 at an image's tokens
IMAGE_INPUTS = ("pixel_", "image_", "spatial_shapes", *TOKEN_TYPES)  # how the names of a model's arguments begin
SHOWN_AS = "[image: "
_OF_THE_TEXT = ("input_ids", "attention_mask")
_OFFSETS = "text_replacement_offsets"
_MOST_SIZES = 4096


class Expansion(NamedTuple):
    """What takes an image's place in the text."""

    text: str
    tokens: int
    features: int  # how many of those the tower's output replaces
    values: int  # that the tower reads


class Vision:
    def __init__(self, model: BaseModel, tokenizer: Any, max_pixels: int | str, *, trusted: bool) -> None:
        config = model_config(model, trusted)
        if not takes_images(config):
            raise BadImage(f"{model.name} takes only text.")
        folder, self._expansions = fetch_processor(model), dict[tuple[int, int], Expansion]()
        self._published = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).is_file()}
        try:
            # Its own tokenizer, since it works in another thread.
            self._processor = image_only_processor(folder, config, copy.deepcopy(tokenizer))
            self.is_bounded = bound_pixels(
                self._processor.image_processor, max_pixels if isinstance(max_pixels, int) else None
            )
            self.token: str = self._processor.image_token  # which a chat template writes once for each image
            self.feature_id: int = self._processor.image_token_ids[0]
            self.probe = _probe()
            names = self._processed([pixels_of(self.probe)]).keys() - {*_OF_THE_TEXT}
            is_known = self.expansion(self.probe).features and all(name.startswith(IMAGE_INPUTS) for name in names)
        except ImportError as error:  # as Mistral's needs torchvision
            raise UserError(
                f"the processor of {model.name} cannot be loaded: {' '.join(str(error).split())}"
            ) from error
        except (OSError, ValueError, TypeError, KeyError, AttributeError, BadImage) as error:
            raise UserError(
                f"the processor of {model.name} cannot be loaded: {first_line(error)}\n"
                f"Its folder needs the publisher's {' and '.join(PROCESSOR_FILES[:2])}."
            ) from error
        if not is_known:
            raise UserError(f"a {config.model_type} model does not put images among its tokens. Name one that does.")
        self.types_tokens = not names.isdisjoint(TOKEN_TYPES)

    @property
    def chat_template(self) -> str | None:
        return self._processor.chat_template

    @property
    def placeholder(self) -> str:
        """The token, with those that the model's own template would put around it."""
        before, after = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return before + self.token + after

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides which pixels the model gets."""
        return json.loads(self._processor.image_processor.to_json_string())

    def expansion(self, image: Image) -> Expansion:
        """It depends on the size alone, so the image need not be read."""
        import numpy
        from PIL.Image import new

        if (size := (image.width, image.height)) in self._expansions:
            return self._expansions[size]
        try:
            made = self._processed([new("RGB", size)], **{f"return_{_OFFSETS}": True})
        except ValueError as error:
            raise BadImage(f"the model's processor refuses {image.name}: {first_line(error).rstrip('.')}.") from None
        ids, text = list(made["input_ids"][0]), made[_OFFSETS][0][0]["replacement"]
        found = Expansion(
            text, len(ids), ids.count(self.feature_id), sum(math.prod(numpy.shape(one)) for one in made["pixel_values"])
        )
        if len(self._expansions) < _MOST_SIZES:
            self._expansions[size] = found
        return found

    def expanded(self, text: str, images: Sequence[Image]) -> str:
        """The text may end before the last of the images."""
        first, *rest = text.split(self.token)
        return first + "".join(self.expansion(image).text + piece for image, piece in zip(images, rest, strict=False))

    def among(self, ids: Sequence[int], images: Sequence[Image]) -> list[Image]:
        """The first images, which these tokens stand for."""
        left, found = ids.count(self.feature_id), list[Image]()
        for image in images:
            if left > 0:
                left -= self.expansion(image).features
                found.append(image)
        if left:
            token = self._processor.tokenizer.convert_ids_to_tokens(self.feature_id)
            raise BadImage(f"its text spells {token}, which this model reads as a part of an image. Take that out.")
        return found

    def inputs(self, ids: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        """For a batch whose rows have these images, one row's after another's."""
        import torch

        if not images:
            return {}
        pixels = {image: pixels_of(image) for image in set(images)}
        made = self._processed([pixels[image] for image in images], return_tensors="pt")
        for name in made.keys() & {*TOKEN_TYPES}:
            made[name] = torch.isin(ids, made["input_ids"][made[name] == 1].to(ids.device)).long()
        return {name: tensor.to(ids.device) for name, tensor in made.items() if name not in _OF_THE_TEXT}

    def abridged(self, text: str, images: Sequence[Image]) -> str:
        """For people: with each image's size in the place of its tokens."""
        for image in images:
            expansion = self.expansion(image)
            shown = f"{SHOWN_AS}{image.width} x {image.height}, {expansion.tokens:,} tokens]"
            text = text.replace(expansion.text.strip(), shown, 1)
        return text

    def save(self, folder: Path) -> None:
        """The publisher's settings with the run's bound. The template is the tokenizer's."""
        stored = {name: json.loads(text) for name, text in self._published.items()}
        named = {"processor_class": type(self._processor).__name__}
        own = {name: value for name, value in stored.get(PROCESSOR_FILES[0], {}).items() if name != "chat_template"}
        stored |= {
            PROCESSOR_FILES[0]: own | named | {"image_processor": self.settings},
            PROCESSOR_FILES[1]: self.settings | named,
        }
        for name, settings in stored.items():
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    def _processed(self, pixels: list[Any], **options: Any) -> Any:
        """As the images of one row, so that none is padded to the tiles of another."""
        return self._processor(text=[self.token * len(pixels)], images=[pixels], add_special_tokens=False, **options)


def takes_images(config: Any) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and getattr(config, "vision_config", True) is not None


def fetch_processor(model: BaseModel) -> Path:
    """The folder that has its files."""
    for name in (*PROCESSOR_FILES, "chat_template.json") if model.revision else ():
        fetch(model.name, name, model.revision, optional=True)
    return files_of(model)


def copy_processor(model: BaseModel, to: Path) -> None:
    source = fetch_processor(model)
    for file in filter(Path.is_file, (source / name for name in PROCESSOR_FILES)):
        shutil.copyfile(file, to / file.name)


def _probe() -> Image:
    """For checks. It is wide, since some processors scale any image up and then cut it into tiles."""
    from PIL.Image import linear_gradient, merge, radial_gradient

    channels = [linear_gradient("L"), radial_gradient("L"), linear_gradient("L").rotate(90)]
    return ImageReader().read(as_png(merge("RGB", channels).resize((256, 64))))
