"""Write small data sets in each layout, from the formats' descriptions."""

import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
from hypothesis import settings
from PIL import Image

MAGIC = bytes.fromhex("0a23d7ce")
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encoded(pixels, format="PNG", mode=None, **options):
    image, content = Image.fromarray(pixels), io.BytesIO()
    (image.convert(mode) if mode else image).save(content, format, **options)
    return content.getvalue()


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def planes(images):
    return np.hstack([images[..., colour].reshape(len(images), 1024) for colour in range(3)])


def binary_batch(images, labels):
    rows = zip(labels, planes(images), strict=True)
    return b"".join(bytes([label]) + row.tobytes() for label, row in rows)


def modern_batch(images, labels, protocol=4):
    return pickle.dumps({"data": planes(images), "labels": list(map(int, labels))}, protocol)


def python2_batch(images, labels):
    """The opcodes that Python 2 writes, whose strings are bytes."""
    raw = planes(images).tobytes()
    return b"".join(
        [
            b"\x80\x02}q\x01(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n",
            b"K\x00\x85U\x01b\x87R(K\x01M" + struct.pack("<H", len(images)) + b"M\x00\x0c\x86",
            b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN",
            b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T" + struct.pack("<I", len(raw)) + raw,
            b"tbU\x06labels](" + b"".join(b"K" + bytes([label]) for label in labels) + b"eu.",
        ]
    )


def record(image, label):
    """One RecordIO record, split wherever an aligned word is the magic number."""
    if isinstance(label, list):
        payload = struct.pack(f"<IfQQ{len(label)}f", len(label), 0, 0, 0, *label) + image
    else:
        payload = struct.pack("<IfQQ", 0, label, 0, 0) + image
    cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == MAGIC]
    spans = zip([0, *(at + 4 for at in cuts)], [*cuts, len(payload)], strict=True)
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | end - at) + payload[at:end] + bytes(-(end - at) % 4)
        for flag, (at, end) in zip(flags, spans, strict=True)
    )


def write_records(path, records, index=True):
    """Returns the offsets."""
    path.write_bytes(b"".join(records))
    offsets = np.cumsum([0, *map(len, records)])[:-1].tolist()
    if index:
        path.with_suffix(".idx").write_text("".join(f"{n}\t{at}\n" for n, at in enumerate(offsets)))
    return offsets


def load(prepared, split, name):
    return np.load(prepared.folder / split / f"{name}.npy")
