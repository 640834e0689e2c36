"""Save and restore a Gluon trainer's state as plain arrays.

Trainer's own `load_states` unpickles the file, and swaps in the optimizer that it finds there.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import mxnet as mx


def _updaters(trainer: mx.gluon.Trainer) -> list[Any]:
    """Whatever holds the momentum, which must not be a parameter server."""
    if not trainer._update_on_kvstore:
        return list(trainer._updaters)
    return [trainer._kvstore._updater]


def save(path: Path, parameters: list[mx.gluon.Parameter], trainer: mx.gluon.Trainer) -> None:
    arrays = {f"value{index}": p.list_data()[0] for index, p in enumerate(parameters)}
    arrays |= {f"momentum{index}": m for index, m in _updaters(trainer)[0].states.items()}
    mx.nd.save(str(path), {name: array.as_in_context(mx.cpu()) for name, array in arrays.items()})


def load(path: Path, parameters: list[mx.gluon.Parameter], trainer: mx.gluon.Trainer) -> None:
    arrays = mx.nd.load(str(path))
    for index, parameter in enumerate(parameters):
        parameter.set_data(arrays[f"value{index}"])
    # set_data has reset a store that held the old weights. Start it again with these.
    if not trainer._kv_initialized:
        trainer._init_kvstore()
        trainer._init_params()
    for updater in _updaters(trainer):
        for index in range(len(trainer._params)):
            updater.states[index] = arrays[f"momentum{index}"].copy()
            # The updater moves it to its weight's context on first use.
            updater.states_synced[index] = False
    mx.nd.waitall()
