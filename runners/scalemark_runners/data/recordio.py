"""Read one image record from a RecordIO file."""

from __future__ import annotations

from typing import BinaryIO

from scalemark_runners.protocol import RECORDIO_FRAME, recordio_image, recordio_piece


def read_record(file: BinaryIO, offset: int) -> tuple[bytes, float]:
    """The encoded image and its first label."""
    file.seek(offset)
    pieces, is_last = [], False
    while not is_last:
        length, is_last = recordio_piece(_read_exactly(file, RECORDIO_FRAME.size))
        pieces.append(_read_exactly(file, length))
        file.read(-length % 4)
    return recordio_image(pieces)


def _read_exactly(file: BinaryIO, length: int) -> bytes:
    content = file.read(length)
    if len(content) < length:
        raise ValueError("the file is cut off")
    return content
