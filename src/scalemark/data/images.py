"""Open single images, and name the one that is wrong."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, UnidentifiedImageError

from scalemark.catalog.workloads import FAMILIES
from scalemark.errors import UsageError
from scalemark_runners.protocol.images import MAX_IMAGE_PIXELS

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
SIDE = FAMILIES["cifar10"].image_size
# Decoding all of ImageNet takes an hour. The runners name any other bad image when they meet it.
SPOT_CHECKS = 100

Source = str | io.BytesIO


def is_image(name: str) -> bool:
    return name.lower().endswith(ENDINGS)


def spot_checks(count: int) -> list[int]:
    """Evenly spread indices, the first and last among them."""
    return [round(at) for at in np.linspace(0, count - 1, min(count, SPOT_CHECKS))]


def family_of(source: Source, place: str) -> str:
    with _opened(source, place) as image:
        return "cifar10" if image.size == (SIDE, SIDE) else "imagenet"


def check(source: Source, place: str) -> None:
    with _opened(source, place) as image:
        # A JPEG is then read to its end, but decoded at an eighth of its size.
        image.draft(None, (1, 1))
        image.load()


def cifar_pixels(source: Source, place: str) -> np.ndarray:
    with _opened(source, place) as image:
        # Decoding alone skips a PNG's checksums, and can give wrong pixels for a damaged one.
        image.verify()
    with _opened(source, place) as image:
        if image.size != (SIDE, SIDE):
            raise UsageError(
                f"{place} is {image.width}x{image.height}, but CIFAR-10 images are {SIDE}x{SIDE}. "
                "Resize it, or use the resnet50-imagenet workload."
            )
        return np.asarray(image.convert("RGB"))


@contextmanager
def _opened(source: Source, place: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not an image"
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels"
        raise UsageError(f"cannot read {place}: {cause}. Replace or remove it.") from error
