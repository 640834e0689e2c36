import os
import pickle
import tarfile
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalemark.data import archives
from scalemark.data.prepare import family_of, prepare
from scalemark.errors import UsageError
from tests.data import packing
from tests.data.packing import binary_batch, load, modern_batch, python2_batch, write_tree

IMAGES = packing.noise(12, 32, 32, 3)
LABELS = np.arange(12) * 7 % 10
STEMS = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


def batches(pack=python2_batch):
    name = "cifar-10-batches-bin/{}.bin" if pack is binary_batch else "cifar-10-batches-py/{}"
    parts = zip(STEMS, np.split(IMAGES, 6), np.split(LABELS, 6), strict=True)
    return {name.format(stem): pack(images, labels) for stem, images, labels in parts}


def assert_reads_back(path, into):
    assert family_of(path) == "cifar10"
    prepared = prepare("cifar10", path, into, ("train", "val"))
    assert (prepared.kind, prepared.counts) == ("arrays", {"train": 10, "val": 2})
    for split, part in (("train", slice(10)), ("val", slice(10, None))):
        np.testing.assert_array_equal(load(prepared, split, "images"), IMAGES[part], strict=True)
        np.testing.assert_array_equal(load(prepared, split, "labels"), LABELS[part], strict=True)


def with_numpy_labels(images, labels, convert):
    data = np.asfortranarray(packing.planes(images))
    return pickle.dumps({b"data": data, b"labels": convert(labels), b"batch_label": b""}, 2)


@pytest.mark.parametrize(
    "pack",
    [
        binary_batch,
        python2_batch,
        *(partial(modern_batch, protocol=protocol) for protocol in range(6)),
        partial(with_numpy_labels, convert=list),
        partial(with_numpy_labels, convert=lambda labels: labels.astype(">i4")),
    ],
)
def test_batches_read_from_their_folder_and_its_parent(tmp_path, pack):
    root = write_tree(tmp_path / "mes données", batches(pack))
    assert_reads_back(next(root.iterdir()), tmp_path / "a")
    assert_reads_back(root, tmp_path / "b")


@pytest.mark.filterwarnings("ignore")
def test_the_python2_fixture_is_what_the_standard_unpickler_reads():
    table = pickle.loads(python2_batch(IMAGES, LABELS), encoding="latin1")
    assert np.array_equal(table["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), IMAGES)


@pytest.mark.parametrize("name", ["c.tar.gz", "c.tar.xz", "c.tar", "c.zip"])
@pytest.mark.parametrize("pack", [binary_batch, python2_batch])
def test_archives_read(tmp_path, name, pack):
    assert_reads_back(packing.write_archive(tmp_path / name, batches(pack)), tmp_path / "out")


def test_both_layouts_side_by_side_count_once(tmp_path):
    both = batches() | batches(binary_batch)
    root = write_tree(tmp_path / "in", {os.path.basename(name): both[name] for name in both})
    assert_reads_back(root, tmp_path / "out")


def test_an_archive_writes_nothing_wherever_its_members_point(tmp_path):
    (tmp_path / "in").mkdir()
    files = batches() | {"../up": b"x", str(tmp_path / "absolute"): b"x"}
    archive = packing.write_archive(tmp_path / "in/c.tar", files)
    assert_reads_back(archive, tmp_path / "out")
    assert [p for p in tmp_path.rglob("*") if p.is_file() and p.suffix != ".npy"] == [archive]


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_tree(tmp_path, {"data_batch_1": pickle.dumps({"data": MakesAFolder()})})
    with pytest.raises(UsageError, match=r"data_batch_1 is refused.*mkdir"):
        prepare("cifar10", tmp_path, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data_batch_1.bin", binary_batch(IMAGES, LABELS)[:-1], "data_batch_1.bin is cut off"),
        ("data_batch_1.bin", b"", "is empty"),
        ("data_batch_1.bin", binary_batch(IMAGES, LABELS + 10), "label 10"),
        ("data_batch_1", python2_batch(IMAGES, LABELS)[:9000], "data_batch_1 is cut off"),
        ("data_batch_1", modern_batch(IMAGES, LABELS[:3]), "one integer a row"),
        ("data_batch_1", modern_batch(IMAGES, LABELS - 1), "label -1"),
        ("data_batch_1", pickle.dumps({"data": np.array([None])}), "not of integers"),
        ("data_batch_1", pickle.dumps([1]), "not a CIFAR-10 batch"),
        ("data_batch_2", python2_batch(IMAGES, LABELS), "lacks data_batch_1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_named(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        prepare("cifar10", write_tree(tmp_path, {name: content}), tmp_path / "out")


@pytest.mark.parametrize("name", ["c.tar.gz", "c.tar.xz", "c.tar", "c.zip"])
def test_a_cut_off_archive_is_named(tmp_path, name):
    archive = packing.write_archive(tmp_path / name, batches())
    whole = archive.read_bytes()
    cuts = [0, 100, len(whole) // 2]
    if name == "c.tar":
        with tarfile.open(archive) as tar:
            cuts.append(tar.getmembers()[2].offset)
    else:
        cuts.append(len(whole) - 3)
    for cut in cuts:
        archive.write_bytes(whole[:cut])
        with pytest.raises(UsageError, match=f"{name} is cut off"):
            prepare("cifar10", archive, tmp_path / "out")


def test_an_oversized_archive_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(UsageError, match="over 10,000 bytes"):
        prepare("cifar10", packing.write_archive(tmp_path / "c.zip", batches()), tmp_path / "out")


def test_cifar_is_not_taken_for_imagenet(tmp_path):
    with pytest.raises(UsageError, match="holds CIFAR-10, not ImageNet"):
        prepare("imagenet", write_tree(tmp_path, batches()), tmp_path / "out")


@packing.seeded
@given(at=st.integers(-20, 160), value=st.integers(0, 255))
def test_a_damaged_pickle_is_named_or_still_valid(tmp_path_factory, at, value):
    content = bytearray(python2_batch(IMAGES[:2], LABELS[:2]))
    content[at] = value
    root = write_tree(tmp_path_factory.mktemp("damaged"), {"data_batch_1": content})
    try:
        assert prepare("cifar10", root, root / "out").counts == {"train": 2}
    except UsageError as error:
        assert "data_batch_1" in str(error)
