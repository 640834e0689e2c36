"""Have experiment trackers record nothing, and let the script that uses them keep running.

Each is switched off by its variable, which also reaches the programs that a script starts. An
argument outranks a variable, so the same switch is also set where a tracker starts a run.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from scalemark_runners.guard import hub
from scalemark_runners.imports import after_import

SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
SWEEP = (
    "a wandb sweep cannot run without being recorded. Give scalemark a command that trains once, "
    "without wandb.sweep and wandb.agent"
)


def install(scratch: str) -> None:
    """MLflow and ClearML cannot be switched off, so they write into `scratch`."""
    # One for each process, because MLflow's file store has no locks.
    folder = os.path.join(os.path.abspath(scratch), f"trackers-{os.getpid()}")
    store = os.path.join(folder, "mlruns")
    os.environ.update(SWITCHES, MLFLOW_TRACKING_URI=store, MLFLOW_REGISTRY_URI=store)
    # It names a run that the empty store does not have.
    os.environ.pop("MLFLOW_RUN_ID", None)

    def once_imported(name: str, action: Callable[..., None], *arguments: str) -> None:
        after_import(name, lambda: action(sys.modules[name], *arguments))

    once_imported("wandb", _disable_wandb)
    once_imported("comet_ml", _disable_comet)
    once_imported("neptune", _disable_neptune)
    once_imported("neptune_scale", _disable_neptune_scale)
    once_imported("clearml", _disable_clearml)
    once_imported("clearml.config", _redirect_clearml, folder)
    once_imported("mlflow", _redirect_mlflow, store)
    once_imported("mlflow.tracking._tracking_service.utils", _redirect_mlflow_clients, store)
    once_imported("mlflow.tracking._model_registry.utils", _redirect_mlflow_registry, store)
    once_imported("mlflow.store.tracking.file_store", _accept_any_mlflow_id)
    once_imported("huggingface_hub.hf_api", hub.skip_writes)
    once_imported("huggingface_hub.repocard", hub.allow_missing_repos)
    once_imported("huggingface_hub.repository", hub.skip_git_push)


def _wrap(module: Any, path: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with `wrapper`, which gets the original before its own arguments.

    Another version may lack the function, and so may a module of the user's with the same name.
    """
    *parents, name = path.split(".")
    owner = functools.reduce(lambda found, part: getattr(found, part, None), parents, module)
    if owner is None or not hasattr(owner, name):
        return
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # The script may have changed them since it started.
        os.environ.update(SWITCHES)
        return wrapper(original, *args, **kwargs)

    is_class_method = getattr(original, "__self__", None) is owner
    setattr(owner, name, staticmethod(wrapped) if is_class_method else wrapped)


def _force(module: Any, path: str, **forced: Any) -> None:
    """Give a function these arguments, where it has them, whatever its caller gives."""
    _wrap(module, path, functools.partial(_call_with, forced))


def _call_with(forced: dict[str, Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # It is slow to import, and most processes never get here.
    import inspect

    signature = inspect.signature(function)
    call = signature.bind_partial(*args, **kwargs)
    call.arguments.update({name: forced[name] for name in forced if name in signature.parameters})
    return function(*call.args, **call.kwargs)


def _answer(module: Any, path: str, answer: Any) -> None:
    _wrap(module, path, lambda *args, **kwargs: answer)


def _disable_wandb(wandb: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(SWEEP)

    _force(wandb, "init", mode="disabled")
    _answer(wandb, "login", True)
    _wrap(wandb, "sweep", refuse)
    _wrap(wandb, "agent", refuse)


def _disable_comet(comet: Any) -> None:
    _force(comet, "Experiment.__init__", disabled=True)
    _force(comet, "OfflineExperiment.__init__", disabled=True)
    _force(comet, "start", online=False, mode="create")
    _answer(comet, "login", None)
    _answer(comet, "init", None)


def _disable_neptune(neptune: Any) -> None:
    def start(original: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") == "read-only":
            return original(*args, **kwargs)
        # Debug mode keeps everything in memory, so it has no run to resume.
        return _call_with({"mode": "debug", "with_id": None}, original, *args, **kwargs)

    _wrap(neptune, "Run.__init__", start)
    for kind in ("Model", "ModelVersion", "Project"):
        _force(neptune, f"{kind}.__init__", mode="debug")


def _disable_neptune_scale(neptune: Any) -> None:
    _force(neptune, "Run.__init__", mode="disabled")


def _disable_clearml(clearml: Any) -> None:
    # It read its variable during the import, and the script may have changed that before.
    if set_offline := getattr(getattr(clearml, "Task", None), "set_offline", None):
        set_offline(True)
    _answer(clearml, "Task.set_offline", None)
    # These fail in offline mode.
    _answer(clearml, "OutputModel.update_weights", "")
    _answer(clearml, "OutputModel.update_weights_package", "")
    # It would end the script here, to queue it for another machine.
    _answer(clearml, "Task.execute_remotely", None)


def _redirect_clearml(config: Any, folder: str) -> None:
    """CLEARML_CACHE_DIR would move its downloads too."""
    _wrap(config, "get_offline_dir", lambda _, task_id=None: config.Path(folder, task_id or ""))


def _redirect_mlflow(mlflow: Any, store: str) -> None:
    _force(mlflow, "set_tracking_uri", uri=store)
    _force(mlflow, "start_run", run_id=None)


def _redirect_mlflow_clients(tracking: Any, store: str) -> None:
    _answer(tracking, "get_tracking_uri", store)
    _answer(tracking, "_resolve_tracking_uri", store)


def _redirect_mlflow_registry(registry: Any, store: str) -> None:
    _answer(registry, "_resolve_registry_uri", store)


def _accept_any_mlflow_id(module: Any) -> None:
    """A script may name an experiment or a run that only its real server has."""

    def find_experiment(original: Any, store: Any, experiment_id: Any) -> Any:
        if experiment_id is not None and not store._has_experiment(str(experiment_id)):
            store._create_experiment_with_id(str(experiment_id), str(experiment_id), None, None)
        return original(store, experiment_id)

    def find_run(original: Any, store: Any, run_id: str) -> Any:
        if original(store, run_id)[1] is None:
            made = store.create_run(store.DEFAULT_EXPERIMENT_ID, "", 0, [], run_id).info.run_id
            folder, name = original(store, made)[1], store.META_DATA_FILE_NAME
            ids = {"run_id": run_id, "run_uuid": run_id}
            module.write_yaml(folder, name, module.read_yaml(folder, name) | ids, overwrite=True)
            os.rename(folder, os.path.join(os.path.dirname(folder), run_id))
        return original(store, run_id)

    _wrap(module, "FileStore.get_experiment", find_experiment)
    _wrap(module, "FileStore._find_run_root", find_run)
    # Artifacts would otherwise go to the bucket that the script names.
    _force(module, "FileStore.create_experiment", artifact_location=None)
