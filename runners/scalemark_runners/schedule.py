"""The learning rate as a function of the update count."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from scalemark_runners.protocol import Recipe


def rate_function(recipe: Recipe, first: int = 0, per_update: int = 1) -> Callable[[int], float]:
    """The rate by a counter that starts at `first` and gains `per_update` with each update.

    It is made of NumPy and the standard library alone, so that a parameter server can unpickle it.
    """
    counts = [first + update * per_update for update, _ in recipe.rates]
    return partial(np.interp, xp=counts, fp=[rate for _, rate in recipe.rates])
