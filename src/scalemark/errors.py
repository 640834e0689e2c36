"""Errors that reach the user as one message, with no traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class ScalemarkError(Exception):
    """Something could not be done. The command exits with 1."""

    exit_status = 1


class UsageError(ScalemarkError):
    """A wrong option, suite or input file. The command exits with 2."""

    exit_status = 2


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that a name is unknown, and offer the nearest one or else all of them."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f'Did you mean "{close[0]}"?' if close else f"Choose from {', '.join(choices)}."
    return f'unknown {kind} "{name}". {hint}'
