"""Decode one image and crop it as ImageNet training does."""

from __future__ import annotations

import io
import math
import random
import struct
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from scalemark_runners.protocol import MAX_IMAGE_PIXELS

AREA = (0.08, 1.0)
ASPECT = (3 / 4, 4 / 3)
EVALUATION_CROP = 0.875

# libjpeg can decode at a fraction of the size for a fraction of the work.
REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}
FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
START_OF_SCAN = 0xDA
END_OF_IMAGE = b"\xff\xd9"

# A rank's loader processes are its parallelism.
cv2.setNumThreads(0)


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def random_box(width: int, height: int, draw: random.Random) -> Box:
    """The crop of Szegedy et al., with the same distribution as torchvision's."""
    for _ in range(10):
        area = width * height * draw.uniform(*AREA)
        aspect = math.exp(draw.uniform(math.log(ASPECT[0]), math.log(ASPECT[1])))
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            return Box(draw.randint(0, width - wide), draw.randint(0, height - high), wide, high)
    wide, high = min(width, round(height * ASPECT[1])), min(height, round(width / ASPECT[0]))
    return Box((width - wide) // 2, (height - high) // 2, wide, high)


def central_box(width: int, height: int) -> Box:
    side = max(1, round(min(width, height) * EVALUATION_CROP))
    return Box((width - side) // 2, (height - side) // 2, side, side)


def plain_jpeg_size(encoded: bytes) -> tuple[int, int] | None:
    """(width, height) of a complete grey or three-colour JPEG; None for anything else."""
    if not encoded.startswith(b"\xff\xd8"):
        return None
    at, size = 2, None
    while at + 10 <= len(encoded) and encoded[at] == 0xFF:
        marker, length, _, height, width, channels = struct.unpack_from(">xBHBHHB", encoded, at)
        if marker in FRAME_MARKERS and channels in (1, 3) and width and height:
            size = width, height
        elif marker == START_OF_SCAN:
            # OpenCV would fill a cut-off file with grey. Pillow raises.
            return size if encoded.rfind(END_OF_IMAGE) > at else None
        at += 2 + length
    return None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_IMAGE_PIXELS:,} pixels")


def decode_whole(encoded: bytes) -> np.ndarray:
    """Any format and colour space, as RGB."""
    with Image.open(io.BytesIO(encoded)) as image:
        _check_size(*image.size)
        if image.mode.startswith("I;16"):
            # Pillow would clip sixteen bits to eight, which leaves a white picture.
            return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
        return np.array(image.convert("RGB"))


def decode_into(out: np.ndarray, encoded: bytes, draw: random.Random | None) -> None:
    """Fill `out` with a random crop and flip, or with the central crop if there is no `draw`."""
    side = len(out)
    size = plain_jpeg_size(encoded)
    whole = None if size else decode_whole(encoded)
    if size is None:
        assert whole is not None
        size = whole.shape[1], whole.shape[0]
    _check_size(*size)
    box = random_box(*size, draw) if draw else central_box(*size)
    if whole is None:
        crop = _decode_box(encoded, box, side)
    else:
        crop = whole[box.top : box.top + box.height, box.left : box.left + box.width, ::-1]
    # Bilinear sampling skips pixels once it shrinks by more than half.
    method = cv2.INTER_AREA if min(crop.shape[:2]) > 2 * side else cv2.INTER_LINEAR
    resized = cv2.resize(crop, (side, side), interpolation=method)
    if draw and draw.random() < 0.5:
        # Reversing each row's bytes mirrors it and turns BGR into RGB at once.
        cv2.flip(resized.reshape(side, -1), 1, dst=out.reshape(side, -1))
    else:
        cv2.cvtColor(resized, cv2.COLOR_BGR2RGB, dst=out)


def _decode_box(encoded: bytes, box: Box, side: int) -> np.ndarray:
    """The box in BGR, at the smallest scale that still has `side` pixels each way."""
    shrink = next(n for n in REDUCED if n == 1 or min(box.width, box.height) >= n * side)
    flags = REDUCED[shrink] | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    if image is None:
        raise ValueError("its JPEG data is damaged")
    left, top, width, height = (value // shrink for value in box)
    return image[top : top + height, left : left + width]
