"""Images in one folder a class, labelled by the sorted names of the training folders."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scalemark.catalog.workloads import FAMILIES
from scalemark.data import images
from scalemark.errors import UsageError

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "validation", "valid", "test")}
# Left by archivers and file systems. Taken for classes, they would shift the labels.
STRAY = ("__MACOSX", "lost+found", "@eaDir", "__pycache__")


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in STRAY


def split_folder(root: Path, split: str) -> Path | None:
    present = {name.lower(): name for name in _subfolders(root)}
    return next((root / present[name] for name in SPLIT_NAMES[split] if name in present), None)


@dataclass(frozen=True)
class ClassFolders:
    root: Path
    train: Path
    classes: tuple[str, ...]
    first_image: str

    @classmethod
    def at(cls, root: Path) -> ClassFolders | None:
        train = split_folder(root, "train") or root
        classes = _subfolders(train)
        if train == root:
            _refuse_parent(root, classes)
        first = next((image for name in classes for image in _images(train / name)), None)
        if first:
            return cls(root, train, tuple(classes), first)
        _refuse_flat(train)
        if train != root:
            raise UsageError(f"{train} holds no images. Put them in {train}/<class>/.")
        return None

    def family(self) -> str:
        return images.family_of(self.first_image, self.first_image)

    def arrays(self, split: str) -> dict[str, np.ndarray]:
        paths, labels = self._labelled(split, FAMILIES["cifar10"].classes)
        pixels = [images.cifar_pixels(path, path) for path in paths]
        return {"images": np.stack(pixels), "labels": labels}

    def files(self, split: str) -> dict[str, np.ndarray]:
        paths, labels = self._labelled(split, FAMILIES["imagenet"].classes)
        for index in images.spot_checks(len(paths)):
            images.check(paths[index], paths[index])
        columns = np.arange(len(paths)), np.full(len(paths), -1), labels
        return {
            "paths": np.array([os.fsencode(path) for path in paths]),
            "entries": np.stack(columns, axis=1),
        }

    def _labelled(self, split: str, most_classes: int) -> tuple[list[str], np.ndarray]:
        if len(self.classes) > most_classes:
            raise UsageError(
                f"{self.train} has {len(self.classes)} class folders, but the network has "
                f"{most_classes} outputs. Remove the extra folders, or use another workload."
            )
        folder = self.train if split == "train" else split_folder(self.root, split)
        if folder is None:
            raise UsageError(
                f"{self.root} has no validation images. "
                "Give a folder that holds train/ and either val/ or test/."
            )
        label_of = {name: label for label, name in enumerate(self.classes)}
        paths: list[str] = []
        labels: list[int] = []
        for name in _subfolders(folder):
            found = list(_images(folder / name))
            if found and name not in label_of:
                raise UsageError(
                    f"{folder / name} is not a class of {self.train}. Rename or remove it."
                )
            paths += found
            labels += [label_of[name] for _ in found]
        if not paths:
            _refuse_flat(folder)
            raise UsageError(f"{folder} holds no images. Put them in {folder}/<class>/.")
        return paths, np.array(labels, np.int64)


def _refuse_parent(root: Path, names: list[str]) -> None:
    """Whole data sets, or a lone split, must not pass for classes."""
    for name in names:
        if os.path.isdir(root / name / "train"):
            raise UsageError(f"{root} is above the data set. Give {root / name} instead.")
    if names and all(name.lower() in SPLIT_NAMES["val"] for name in names):
        raise UsageError(f"{root} has no training images. Put them in {root}/train/<class>/.")


def _refuse_flat(folder: Path) -> None:
    if any(images.is_image(entry.name) for entry in _entries(folder)):
        raise UsageError(
            f"the images in {folder} are in no class folders, so they have no labels. "
            f"Sort them into {folder}/<class>/."
        )


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """In an order that is the same on every machine."""
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not is_stray(e.name)), key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(folder) if entry.is_dir()]


def _images(folder: Path | str) -> Iterator[str]:
    for entry in _entries(folder):
        # A linked folder could lead back here.
        if entry.is_dir(follow_symlinks=False):
            yield from _images(entry.path)
        elif images.is_image(entry.name):
            yield entry.path
