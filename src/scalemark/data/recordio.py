"""MXNet's RecordIO files. CIFAR-10 is decoded here; of ImageNet, the records are only found."""

from __future__ import annotations

import io
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from scalemark.catalog.workloads import FAMILIES
from scalemark.data import folders, images
from scalemark.errors import UsageError
from scalemark_runners.protocol.images import RECORDIO_FRAME, recordio_image, recordio_piece

VAL_NAME = re.compile(rf"(?<![a-z])({'|'.join(folders.SPLIT_NAMES['val'])})(?![a-z])")
SPLIT_WORD = re.compile(rf"train(ing)?|{VAL_NAME.pattern}")
# What MXNet's cifar10.zip unpacks to.
CIFAR_FOLDER = "cifar"
RAW_IMAGE_BYTES = 3 * images.SIDE * images.SIDE
PNG_OR_JPEG = (b"\x89PNG", b"\xff\xd8\xff")
AGAIN = "Copy or pack it again."


def is_records(path: Path) -> bool:
    return path.suffix.lower() == ".rec" and not folders.is_stray(path.name)


@dataclass(frozen=True)
class Records:
    root: Path
    splits: dict[str, list[Path]]

    @classmethod
    def of_file(cls, path: Path) -> Records:
        beside = [file for file in _by_split(path.parent)["val"] if file != path]
        named_alike = [file for file in beside if _set_name(file) == _set_name(path)]
        return cls(path.parent, {"train": [path], "val": named_alike or beside})

    @classmethod
    def of_folder(cls, root: Path) -> Records | None:
        splits = _by_split(root)
        for split, files in splits.items():
            if not files and (folder := folders.split_folder(root, split)):
                files += sorted(filter(is_records, folder.iterdir()))
        if splits["train"] or (splits["val"] and not folders.split_folder(root, "train")):
            return cls(root, splits)
        return None

    def family(self) -> str:
        first, *others = self._paths("train")
        family = _family_of(first)
        for other in others:
            if _family_of(other) != family:
                raise UsageError(
                    f"{first} and {other} are different data sets: only one has images of "
                    f"{images.SIDE}x{images.SIDE}. Give the file that you want."
                )
        return family

    def arrays(self, split: str) -> dict[str, np.ndarray]:
        samples: list[tuple[np.ndarray, int]] = []
        for path in self._paths_of_family(split):
            with path.open("rb") as file:
                samples += _Reader(file, path).cifar_samples()
        pixels, labels = zip(*samples, strict=True)
        return {"images": np.stack(pixels), "labels": np.array(labels, np.int64)}

    def files(self, split: str) -> dict[str, np.ndarray]:
        paths, entries = self._paths_of_family(split), []
        for number, path in enumerate(paths):
            with path.open("rb") as file:
                offsets = _Reader(file, path).checked_offsets()
            # The label stays in the record, where the runners read it.
            entries.append(np.stack(np.broadcast_arrays(number, offsets, -1), axis=1))
        return {
            "paths": np.array([os.fsencode(path) for path in paths]),
            "entries": np.concatenate(entries),
        }

    def _paths(self, split: str) -> list[Path]:
        if not self.splits[split]:
            raise UsageError(f"{self.root} has no {split} records. Add {split}.rec to it.")
        return self.splits[split]

    def _paths_of_family(self, split: str) -> list[Path]:
        """MXNet's examples download CIFAR-10 and ImageNet's validation images to one folder."""
        family = self.family()
        paths = [path for path in self._paths(split) if _family_of(path) == family]
        if not paths:
            raise UsageError(
                f"{self.splits[split][0]} and {self.splits['train'][0]} are different data sets: "
                f"only one has images of {images.SIDE}x{images.SIDE}. Add the right {split}.rec."
            )
        return paths


def _family_of(path: Path) -> str:
    with path.open("rb") as file:
        return images.family_of(_Reader(file, path).image(0)[0], f"{path} at byte 0")


def _set_name(path: Path) -> str:
    """What cifar10_train.rec and cifar10_val.rec have in common."""
    return SPLIT_WORD.sub("", path.stem.lower())


def _by_split(folder: Path) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {"train": [], "val": []}
    for path in sorted(filter(is_records, folder.iterdir())):
        name = path.stem.lower()
        splits["val" if "train" not in name and VAL_NAME.search(name) else "train"].append(path)
    return splits


class _Reader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._descriptor, self._path = file.fileno(), path
        self._size = os.fstat(self._descriptor).st_size
        if not self._size:
            raise UsageError(f"{path} is empty. {AGAIN}")

    def checked_offsets(self) -> list[int]:
        offsets = self._indexed() or self._scanned()
        for index in images.spot_checks(len(offsets)):
            encoded, _ = self._labelled(offsets[index], FAMILIES["imagenet"].classes)
            images.check(encoded, f"{self._path} at byte {offsets[index]}")
        return offsets

    def cifar_samples(self) -> list[tuple[np.ndarray, int]]:
        # Every record is read anyway, but only the index shows a cut between two records.
        self._indexed()
        samples = []
        for offset in self._scanned():
            encoded, label = self._labelled(offset, FAMILIES["cifar10"].classes)
            samples.append((images.cifar_pixels(encoded, f"{self._path} at byte {offset}"), label))
        return samples

    def image(self, offset: int) -> tuple[io.BytesIO, float]:
        pieces = [os.pread(self._descriptor, size, at) for at, size in self._record(offset)[0]]
        try:
            encoded, label = recordio_image(pieces)
        except ValueError:
            raise UsageError(f"{self._path} has no image at byte {offset}. {AGAIN}") from None
        if len(encoded) == RAW_IMAGE_BYTES and not encoded.startswith(PNG_OR_JPEG):
            raise UsageError(
                f"{self._path} at byte {offset} seems to hold raw pixels, and nothing tells their "
                "order. Pack it as PNG, with im2rec or mxnet.recordio.pack_img."
            )
        return io.BytesIO(encoded), label

    def _labelled(self, offset: int, classes: int) -> tuple[io.BytesIO, int]:
        encoded, label = self.image(offset)
        if not (label.is_integer() and 0 <= label < classes):
            raise UsageError(
                f"{self._path} at byte {offset} has the label {label:g}, but the network has "
                f"{classes} outputs. Pack it with whole labels from 0 to {classes - 1}."
            )
        return encoded, int(label)

    def _scanned(self) -> list[int]:
        offsets, at = [], 0
        while at < self._size:
            offsets.append(at)
            at = self._record(at)[1]
        return offsets

    def _indexed(self) -> list[int]:
        """The .idx saves a seek a record. One that is missing, stale or damaged is passed over."""
        index = self._path.with_suffix(".idx")
        try:
            lines = index.read_text(encoding="utf-8-sig").splitlines()
            offsets = sorted({int(line.split()[1]) for line in lines if line.strip()})
        except (OSError, ValueError, IndexError):
            return []
        if offsets[:1] != [0]:
            return []
        if offsets[-1] >= self._size:
            raise UsageError(
                f"{self._path} is cut off: {index.name} lists a record at byte {offsets[-1]}, "
                f"but it ends at {self._size}. {AGAIN}"
            )
        ends = [*offsets[1:], self._size]
        with suppress(UsageError):
            if all(self._record(offsets[n])[1] == ends[n] for n in images.spot_checks(len(ends))):
                return offsets
        return []

    def _record(self, offset: int) -> tuple[list[tuple[int, int]], int]:
        """The (start, length) of each piece of a record, and where the next record starts."""
        pieces, at = [], offset
        while at + RECORDIO_FRAME.size <= self._size:
            frame = os.pread(self._descriptor, RECORDIO_FRAME.size, at)
            try:
                length, is_last = recordio_piece(frame)
            except ValueError:
                raise UsageError(
                    f"{self._path} is damaged, or is not RecordIO: "
                    f"no record starts at byte {at}. {AGAIN}"
                ) from None
            pieces.append((at + RECORDIO_FRAME.size, length))
            at += RECORDIO_FRAME.size + length + -length % 4
            if is_last and at <= self._size:
                return pieces, at
        raise UsageError(f"{self._path} is cut off in the record at byte {offset}. {AGAIN}")
