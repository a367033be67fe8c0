"""Reads photographs, upright and in RGB."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but hands some of them to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm"),
)


def read_image(source: Any) -> Image:
    """`source` is a path or an image of Pillow. Transparency is dropped; of frames, the first."""
    from PIL import Image, ImageOps

    if isinstance(source, Image.Image):
        name = "the image"
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    else:
        raise UsageError(f"an image is a path or an image of Pillow; got {type(source).__name__}")
    try:
        with warnings.catch_warnings(action="ignore"):  # of large sizes, palettes and bad metadata
            if isinstance(source, Image.Image):
                image = ImageOps.exif_transpose(source).convert("RGB")
            else:
                known = [each for each in FORMATS if each in Image.registered_extensions().values()]
                with Image.open(source, formats=known) as opened:
                    image = ImageOps.exif_transpose(opened).convert("RGB")
    except Image.UnidentifiedImageError:
        raise UsageError(f"{name} is no image; presk reads {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise UsageError(f"{name} has more than the limit of {limit:,} pixels") from None
    except MemoryError:
        raise UsageError(f"there is not enough memory to decode {name}") from None
    except Exception as failure:  # decoders raise errors of many kinds
        if isinstance(failure, OSError) and failure.strerror:
            raise UsageError(f"cannot read {name}: {failure.strerror}") from None
        raise UsageError(f"{name} is a damaged image: {failure}") from None
    if 0 in image.size:
        raise UsageError(f"{name} has no pixels")
    return image


def images_in(folder: str) -> list[Path]:
    """By name, with those of its sub-folders. Hidden files and folders are left out."""
    found = (path for path in Path(folder).rglob("*") if path.suffix.lower() in SUFFIXES)
    shown = (x for x in found if not any(p.startswith(".") for p in x.relative_to(folder).parts))
    return sorted(filter(Path.is_file, shown))
