"""Decodes an image's bytes to the pixels that a viewer would show, and encodes pixels again."""

from __future__ import annotations

import base64
import io
import warnings
from typing import TYPE_CHECKING

from recipes.core.errors import first_line
from recipes.images.references import BadImage

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

MAX_PIXELS = 120_000_000  # a phone's largest photo has 108 million
# Pillow knows more formats, but for some of them it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_THUMBNAIL_SIDE = 192


def decode(data: bytes, name: str) -> Pixels:
    """Decode an image file's bytes to upright RGB pixels, with white where the image is transparent.

    An animation gives its first frame. Raise `BadImage`, which calls the image `name`, if it is damaged or too large.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = BadImage(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        # Pillow warns of its own limit on pixels, and of metadata that it skips.
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            _check_single_page(image, name)
            image.load()
            return _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadImage(f"{name} is damaged, or is not an image in {', '.join(_FORMATS)}. Save it as one.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"{name} is damaged: {first_line(error).rstrip('.')}. Copy or save it again.") from None


def encode_png(image: Pixels) -> bytes:
    """Return a Pillow image as the bytes of a PNG file, upright and in RGB."""
    from PIL import ImageOps

    file = io.BytesIO()
    _to_rgb(ImageOps.exif_transpose(image)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def thumbnail_url(image: Pixels) -> str:
    """Shrink a Pillow image in place, and return it as a JPEG in a data URL."""
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _check_single_page(image: Pixels, name: str) -> None:
    """Raise `BadImage` for a TIFF file of several pages, since all pages but the first would be lost."""
    if image.format != "TIFF":
        return
    pages = getattr(image, "n_frames", 1)
    if pages > 1:
        raise BadImage(f"{name} has {pages} pages. Save each as an image, and list those that the row needs.")


def _to_rgb(image: Pixels) -> Pixels:
    """Convert an image of any mode to 8-bit RGB, using a CMYK image's colour profile and a white background."""
    from PIL import Image, ImageCms

    if image.mode.startswith("I"):  # 16 bits, of which `convert` would take every value above 255 for white
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        own_profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        image = ImageCms.ImageCmsTransform(own_profile, srgb_profile, "CMYK", "RGB").apply(image)

    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")
