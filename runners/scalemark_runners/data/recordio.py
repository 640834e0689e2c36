"""Read one image record from a RecordIO file."""

from __future__ import annotations

import struct
from typing import BinaryIO

from scalemark_runners.protocol import RECORDIO_MAGIC

FRAME = struct.Struct("<II")
HEADER = struct.Struct("<IfQQ")
WHOLE, LAST_PIECE = 0, 3


def read_record(file: BinaryIO, offset: int) -> tuple[bytes, float]:
    """The encoded image and its first label."""
    file.seek(offset)
    pieces = []
    while True:
        magic, word = FRAME.unpack(_read_exactly(file, FRAME.size))
        if magic != RECORDIO_MAGIC:
            raise ValueError("no record starts there")
        flag, length = word >> 29, word & (1 << 29) - 1
        pieces.append(_read_exactly(file, length))
        file.read(-length % 4)
        if flag in (WHOLE, LAST_PIECE):
            break
    # The writer cuts a payload wherever it holds the magic number, and drops those four bytes.
    payload = struct.pack("<I", RECORDIO_MAGIC).join(pieces)
    try:
        more_labels, label, _, _ = HEADER.unpack_from(payload)
        if more_labels:
            (label,) = struct.unpack_from("<f", payload, HEADER.size)
    except struct.error:
        raise ValueError("the record is too short to hold an image") from None
    return payload[HEADER.size + 4 * more_labels :], label


def _read_exactly(file: BinaryIO, length: int) -> bytes:
    content = file.read(length)
    if len(content) < length:
        raise ValueError("the file is cut off")
    return content
