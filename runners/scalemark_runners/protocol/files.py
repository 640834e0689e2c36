"""Dataclasses as JSON files."""

from __future__ import annotations

import json
import os
import types
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
_hints = cache(get_type_hints)
# The probe only writes, so it can do without this on Python 3.9.
UnionType = getattr(types, "UnionType", None)


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, whenever the process or the disk fails."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Write atomically. Dataclasses become objects."""
    write_atomically(path, (json.dumps(value, default=asdict, indent=indent) + "\n").encode())


def decode(kind: type[T], raw: Any, name: str = "it") -> T:
    """Build the type from JSON. Anything of another shape raises TypeError or ValueError."""
    built: T = _decode(kind, raw, name)
    return built


def _decode(kind: Any, raw: Any, name: str) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if kind is Any or (raw is None and type(None) in (kind, *parts)):
        return raw
    if origin is UnionType:
        return _decode(parts[0], raw, name)
    if hasattr(kind, "__dataclass_fields__") and isinstance(raw, dict):
        hints = _hints(kind)
        return kind(**{key: _decode(hints.get(key, Any), raw[key], key) for key in raw})
    if origin is dict and isinstance(raw, dict):
        return {key: _decode(parts[1], value, key) for key, value in raw.items()}
    if origin in (list, tuple) and isinstance(raw, list):
        each = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(raw)
        return origin(_decode(part, value, name) for part, value in zip(each, raw, strict=True))
    if type(raw) is kind or (kind is float and type(raw) is int):
        return raw
    raise TypeError(f"{name} is {raw!r:.40}, not of type {origin.__name__}")
