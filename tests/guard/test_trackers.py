"""Each mock has the real package's layout and precedence: an argument outranks a variable."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.conftest import ROOT

HUB = """
    from concurrent.futures import ThreadPoolExecutor
    class HfApi:
        endpoint = "http://127.0.0.1"
        def run_as_future(self, function): return ThreadPoolExecutor().submit(function)
        def create_repo(self, repo_id): print("written")
        def upload_folder(self, *, repo_id, run_as_future=False): print("written")
        def delete_repo(self, repo_id): print("written")
        def hf_hub_download(self, repo_id): return "downloaded"
    api = HfApi()
    create_repo, upload_folder = api.create_repo, api.upload_folder
"""
MOCKS = {
    "wandb.py": """
        import os
        def init(project=None, mode=None): return mode or os.environ["WANDB_MODE"]
        def agent(sweep): print("written")
    """,
    "comet_ml.py": """
        class Experiment:
            def __init__(self, api_key=None, disabled=False): self.disabled = disabled
        def start(mode=None, online=None): return online
    """,
    "neptune.py": """
        class Run:
            def __init__(self, with_id=None, *, mode=None): self.opened = with_id, mode
        init_run = Run
    """,
    "neptune_scale.py": """
        class Run:
            def __init__(self, *, mode=None): self.mode = mode
    """,
    "clearml.py": """
        import os
        class Task:
            offline = os.environ["CLEARML_OFFLINE_MODE"] == "1"
            @classmethod
            def set_offline(cls, offline_mode): cls.offline = offline_mode
    """,
    "mlflow/__init__.py": """
        from mlflow.tracking._tracking_service.utils import *
        from mlflow.tracking._tracking_service.utils import _resolve_tracking_uri
        class MlflowClient:
            def __init__(self, uri=None): self.uri = _resolve_tracking_uri(uri)
    """,
    "mlflow/tracking/_tracking_service/utils.py": """
        import os
        def set_tracking_uri(uri): os.environ["MLFLOW_TRACKING_URI"] = uri
        def get_tracking_uri(): return os.environ["MLFLOW_TRACKING_URI"]
        def _resolve_tracking_uri(uri=None): return uri or get_tracking_uri()
    """,
    "huggingface_hub/hf_api.py": HUB,
}


@pytest.fixture
def guarded(tmp_path):
    """Run a script whose user's environment asks for recording, and give the words it prints."""

    def run(script, mocks=MOCKS):
        for name, text in mocks.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(dedent(text))
        start = "from scalemark_runners.guard import trackers; trackers.install('scratch')\n"
        theirs = {"WANDB_MODE": "online", "CLEARML_OFFLINE_MODE": "0", "MLFLOW_RUN_ID": "real"}
        done = subprocess.run(
            [sys.executable, "-S", "-c", start + dedent(script)],
            cwd=tmp_path,
            env={**os.environ, **theirs, "PYTHONPATH": str(ROOT / "runners")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_the_users_variables_are_overridden_and_no_tracker_is_imported(guarded):
    script = """
        import os, sys
        print(*map(os.getenv, ["WANDB_MODE", "CLEARML_OFFLINE_MODE", "MLFLOW_RUN_ID"]))
        print(*{"wandb", "mlflow", "comet_ml", "clearml", "neptune"} & set(sys.modules))
    """
    assert guarded(script) == ["disabled", "1", "None"]


def test_a_script_cannot_ask_for_recording_by_argument_or_by_variable(guarded):
    script = """
        import os
        os.environ.update(WANDB_MODE="online", CLEARML_OFFLINE_MODE="0")
        import clearml, comet_ml, neptune, neptune_scale
        from wandb import init
        print(init(), init(mode="online"), init("project", "online"))
        print(comet_ml.Experiment("key", False).disabled, comet_ml.start(online=True))
        print(*neptune.init_run("RUN-1", mode="sync").opened, neptune_scale.Run(mode="async").mode)
        clearml.Task().set_offline(False)
        print(clearml.Task.offline)
    """
    expected = ["disabled"] * 3 + ["True", "False", "None", "debug", "disabled", "True"]
    assert guarded(script) == expected


def test_a_run_that_is_only_read_is_left_alone(guarded):
    script = "import neptune; print(*neptune.init_run('RUN-1', mode='read-only').opened)"
    assert guarded(script) == ["RUN-1", "read-only"]


def test_mlflow_writes_to_the_scratch_folder_whatever_server_is_named(guarded, tmp_path):
    script = """
        import mlflow, os
        mlflow.set_tracking_uri("http://127.0.0.1:5000")
        print(mlflow.get_tracking_uri(), os.environ["MLFLOW_TRACKING_URI"])
        print(mlflow.MlflowClient("http://127.0.0.1:5000").uri)
    """
    (store,) = set(guarded(script))
    assert store.startswith(f"{tmp_path}/scratch/")


def test_a_sweep_is_refused_before_it_takes_a_trial(guarded):
    script = """
        import wandb
        try: wandb.agent("sweep")
        except RuntimeError: print("refused")
    """
    assert guarded(script) == ["refused"]


def test_the_hub_is_read_and_never_written(guarded):
    script = """
        from huggingface_hub.hf_api import HfApi, create_repo, upload_folder
        repo = create_repo("me/model")
        push = upload_folder(repo_id=repo.repo_id, run_as_future=True)
        HfApi().delete_repo("me/model")
        print(push.result().repo_url.repo_id, HfApi().hf_hub_download("me/base"))
    """
    assert guarded(script) == ["me/model", "downloaded"]


def test_a_users_own_module_with_a_trackers_name_still_works(guarded):
    own = {f"{name}.py": "moons = 16" for name in ("neptune", "wandb", "clearml", "mlflow")}
    assert guarded("import neptune, wandb, clearml, mlflow; print(neptune.moons)", own) == ["16"]
