"""An image's bytes to its pixels, as a viewer would show them."""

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
# Pillow knows more, but for some of those it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_THUMBNAIL_SIDE = 192


def decode(data: bytes, name: str) -> Pixels:
    """In RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = BadImage(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of its own limit, and of metadata that it passes over
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
                raise BadImage(f"{name} has {pages} pages. Save each as an image, and list those that the row needs.")
            image.load()
            return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadImage(f"{name} is damaged, or is not an image in {', '.join(_FORMATS)}. Save it as one.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"{name} is damaged: {first_line(error).rstrip('.')}. Copy or save it again.") from None


def as_png(image: Pixels) -> bytes:
    from PIL import ImageOps

    _in_rgb(ImageOps.exif_transpose(image)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(image: Pixels) -> str:
    """As a data URL."""
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _in_rgb(image: Pixels) -> Pixels:
    from PIL import Image, ImageCms

    if image.mode.startswith("I"):  # 16 bits, of which `convert` would take all above 255 for white
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = ImageCms.ImageCmsTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")),
            "CMYK",
            "RGB",
        ).apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
