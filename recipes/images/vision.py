"""Wraps a model's own processor, which gives the tokens that stand for an image and the tensors that go with them."""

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
from recipes.images.decoding import encode_png
from recipes.images.locator import pixels_of
from recipes.images.references import BadImage, Image
from recipes.images.sources import ImageReader
from recipes.models.hub import fetch, folder_of_model
from recipes.models.loading import model_config

if TYPE_CHECKING:
    from torch import Tensor

_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_FILES = (_PROCESSOR_CONFIG, _IMAGE_PROCESSOR_CONFIG, "video_preprocessor_config.json")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # model inputs that are 1 at an image's tokens
IMAGE_INPUTS = ("pixel_", "image_", "spatial_shapes", *TOKEN_TYPES)  # how the names of a model's image inputs begin
IMAGE_LABEL_PREFIX = "[image: "  # begins the label that `Vision.abbreviate_images` writes for an image
_TEXT_INPUTS = ("input_ids", "attention_mask")
_MAX_CACHED_SIZES = 4096


class Expansion(NamedTuple):
    """The text that replaces an image's single token before a prompt is tokenized, and what the image costs."""

    text: str
    tokens: int  # how many tokens the text has
    features: int  # how many of those tokens are replaced by the vision tower's output
    values: int  # how many pixel values the vision tower reads


class Vision:
    """The image side of a vision-language model: turns image references into the model's tokens and input tensors."""

    def __init__(self, model: BaseModel, tokenizer: Any, max_pixels: int | str, *, trusted: bool) -> None:
        """Load the model's processor, limit images to `max_pixels` where it allows that, and try it on a test image.

        Raise `BadImage` if the model takes only text, and `UserError` if its processor cannot be used.
        """
        config = model_config(model, trusted)
        if not takes_images(config):
            raise BadImage(f"{model.name} takes only text.")

        folder = fetch_processor(model)
        self._published_files = {file.name: file.read_bytes() for file in _processor_files_in(folder)}
        self._expansions_by_size: dict[tuple[int, int], Expansion] = {}
        pixel_limit = max_pixels if isinstance(max_pixels, int) else None

        try:
            # The processor gets its own copy of the tokenizer, since it works in another thread.
            self._processor = image_only_processor(folder, config, copy.deepcopy(tokenizer))
            self.is_bounded = bound_pixels(self._processor.image_processor, pixel_limit)
            self.token: str = self._processor.image_token  # a chat template writes this once for each image
            self.feature_id: int = self._processor.image_token_ids[0]  # the token that the tower's output replaces
            self.probe = _make_probe_image()
            input_names = self._run_processor([pixels_of(self.probe)]).keys() - set(_TEXT_INPUTS)
            has_image_tokens = self.expansion(self.probe).features > 0
        except ImportError as error:  # Mistral's processor, for one, needs torchvision
            raise UserError(
                f"the processor of {model.name} cannot be loaded: {' '.join(str(error).split())}"
            ) from error
        except (OSError, ValueError, TypeError, KeyError, AttributeError, BadImage) as error:
            raise UserError(
                f"the processor of {model.name} cannot be loaded: {first_line(error)}\n"
                f"Its folder needs the publisher's {_PROCESSOR_CONFIG} and {_IMAGE_PROCESSOR_CONFIG}."
            ) from error

        if not has_image_tokens or not all(name.startswith(IMAGE_INPUTS) for name in input_names):
            raise UserError(f"a {config.model_type} model does not put images among its tokens. Name one that does.")
        self.types_tokens = not input_names.isdisjoint(TOKEN_TYPES)  # whether the model takes token type ids

    @property
    def chat_template(self) -> str | None:
        """The processor's chat template, which may know images where the tokenizer's knows only text."""
        return self._processor.chat_template

    @property
    def placeholder(self) -> str:
        """The image token, between the start and end tokens that the model's own template would put around it."""
        start = getattr(self._processor, "vision_start_token", "")
        end = getattr(self._processor, "vision_end_token", "")
        return start + self.token + end

    @property
    def settings(self) -> dict[str, Any]:
        """The image processor's settings, which are all that decides which pixels the model gets."""
        return json.loads(self._processor.image_processor.to_json_string())

    def expansion(self, image: Image) -> Expansion:
        """Return the text that stands for an image in a prompt, with its counts of tokens and pixel values.

        These depend on the image's size alone, so a blank image is processed in its place, and the result is cached.
        """
        import numpy
        import PIL.Image

        size = (image.width, image.height)
        if size in self._expansions_by_size:
            return self._expansions_by_size[size]

        try:
            output = self._run_processor([PIL.Image.new("RGB", size)], return_text_replacement_offsets=True)
        except ValueError as error:
            raise BadImage(f"the model's processor refuses {image.name}: {first_line(error).rstrip('.')}.") from None
        ids = list(output["input_ids"][0])
        expansion = Expansion(
            text=output["text_replacement_offsets"][0][0]["replacement"],
            tokens=len(ids),
            features=ids.count(self.feature_id),
            values=sum(math.prod(numpy.shape(pixels)) for pixels in output["pixel_values"]),
        )

        if len(self._expansions_by_size) < _MAX_CACHED_SIZES:
            self._expansions_by_size[size] = expansion
        return expansion

    def expand_image_tokens(self, text: str, images: Sequence[Image]) -> str:
        """Return `text` with each image token replaced by the full text for the next of `images`.

        The text may have fewer image tokens than there are images, as when it is only the start of a chat.
        """
        before_first_image, *after_each_image = text.split(self.token)
        pieces = [before_first_image]
        for image, following_text in zip(images, after_each_image, strict=False):
            pieces.append(self.expansion(image).text)
            pieces.append(following_text)
        return "".join(pieces)

    def images_in_tokens(self, ids: Sequence[int], images: Sequence[Image]) -> list[Image]:
        """Return the first of `images`, as many as the image tokens in `ids` stand for. `ids` may be a row's start.

        Raise `BadImage` if the tokens do not add up to whole images, as when the row's text spells an image token.
        """
        unmatched_tokens = ids.count(self.feature_id)
        matched_images = []
        for image in images:
            if unmatched_tokens <= 0:
                break
            unmatched_tokens -= self.expansion(image).features
            matched_images.append(image)

        if unmatched_tokens != 0:
            token = self._processor.tokenizer.convert_ids_to_tokens(self.feature_id)
            raise BadImage(f"its text spells {token}, which this model reads as a part of an image. Take that out.")
        return matched_images

    def inputs(self, ids: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        """Return the model's image inputs, such as `pixel_values`, for a batch of token ids, on the batch's device.

        `images` lists the first row's images, then the second row's, and so on.
        """
        import torch

        if not images:
            return {}
        pixels = {image: pixels_of(image) for image in set(images)}
        output = self._run_processor([pixels[image] for image in images], return_tensors="pt")

        # The processor has marked the image tokens of its own text. Mark the same tokens in the batch instead.
        for name in TOKEN_TYPES:
            if name in output:
                image_token_ids = output["input_ids"][output[name] == 1]
                output[name] = torch.isin(ids, image_token_ids.to(ids.device)).long()
        return {name: tensor.to(ids.device) for name, tensor in output.items() if name not in _TEXT_INPUTS}

    def abbreviate_images(self, text: str, images: Sequence[Image]) -> str:
        """Return `text` for display, with each image's tokens replaced by a label: "[image: 64 x 48, 12 tokens]"."""
        for image in images:
            expansion = self.expansion(image)
            label = f"{IMAGE_LABEL_PREFIX}{image.width} x {image.height}, {expansion.tokens:,} tokens]"
            text = text.replace(expansion.text.strip(), label, 1)
        return text

    def save(self, folder: Path) -> None:
        """Write the processor's files into `folder`: the publisher's settings, with this run's limit on pixels.

        The processor's chat template is left out, since the template is saved with the tokenizer.
        """
        configs = {name: json.loads(content) for name, content in self._published_files.items()}
        processor_class = type(self._processor).__name__

        processor_config = configs.setdefault(_PROCESSOR_CONFIG, {})
        processor_config.pop("chat_template", None)
        processor_config["processor_class"] = processor_class
        processor_config["image_processor"] = self.settings
        configs[_IMAGE_PROCESSOR_CONFIG] = self.settings | {"processor_class": processor_class}

        for name, config in configs.items():
            (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    def _run_processor(self, pixels: list[Any], **options: Any) -> Any:
        """Return the processor's output for some Pillow images, with a text of one image token for each.

        They are passed as the images of one row, so that no image is padded to the number of tiles of another.
        """
        return self._processor(text=[self.token * len(pixels)], images=[pixels], add_special_tokens=False, **options)


def takes_images(config: Any) -> bool:
    """Return whether a transformers config is that of an image-and-text model which has its vision tower."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    lacks_tower = hasattr(config, "vision_config") and config.vision_config is None
    return not lacks_tower


def fetch_processor(model: BaseModel) -> Path:
    """Download the processor's files if the model is from the hub, and return the folder that has the model's files."""
    if model.revision:
        for name in (*PROCESSOR_FILES, "chat_template.json"):
            fetch(model.name, name, model.revision, optional=True)
    return folder_of_model(model)


def copy_processor(model: BaseModel, to: Path) -> None:
    """Copy a model's processor files, unchanged, into the folder `to`."""
    for file in _processor_files_in(fetch_processor(model)):
        shutil.copyfile(file, to / file.name)


def _processor_files_in(folder: Path) -> list[Path]:
    """Return the processor's config files that exist in a model's folder."""
    return [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]


def _make_probe_image() -> Image:
    """Return a small image of gradients, for checking a model and its processor.

    It is wide, since some processors scale any image up and then cut it into tiles.
    """
    from PIL.Image import linear_gradient, merge, radial_gradient

    channels = [linear_gradient("L"), radial_gradient("L"), linear_gradient("L").rotate(90)]
    return ImageReader().read(encode_png(merge("RGB", channels).resize((256, 64))))
