"""Tell from its names how a data set is laid out."""

from __future__ import annotations

from pathlib import Path

from scalemark.data import archives, cifar, folders, recordio
from scalemark.errors import UsageError

EXPECTED = (
    "Expected CIFAR-10 batches (a folder or the archive), "
    "class folders such as train/<class>/*.jpg, or RecordIO (.rec) files."
)

# Each has `family()`, the data set that it most likely is, and gives a split's arrays by name.
# `arrays` gives `images` and `labels`: all the pixels, for CIFAR-10.
# `files` gives `paths` and `entries`: where each image is, for ImageNet.
Layout = cifar.Batches | folders.ClassFolders | recordio.Records


def recognise(path: Path) -> Layout:
    layout = _of_folder(path) if path.is_dir() else _of_file(path)
    if layout is None:
        raise UsageError(f"{path} holds no data set that scalemark knows. {EXPECTED}")
    return layout


def _of_file(path: Path) -> Layout | None:
    if not path.is_file():
        return None
    if recordio.is_records(path):
        return recordio.Records.of_file(path)
    if cifar.is_batch(path.name):
        raise UsageError(f"{path} is one batch of CIFAR-10. Give its folder, {path.parent}.")
    return cifar.Batches(path) if archives.holds(path, cifar.is_batch) else None


def _of_folder(path: Path) -> Layout | None:
    for folder in (path, *(path / name for name in cifar.FOLDERS)):
        if folder.is_dir() and any(cifar.is_batch(file.name) for file in folder.iterdir()):
            return cifar.Batches(folder)
    if records := recordio.Records.of_folder(path):
        return records
    for name in cifar.ARCHIVES:
        if (path / name).is_file() and not folders.split_folder(path, "train"):
            return _of_file(path / name)
    if class_folders := folders.ClassFolders.at(path):
        return class_folders
    unpacked = path / recordio.CIFAR_FOLDER
    return recordio.Records.of_folder(unpacked) if unpacked.is_dir() else None
