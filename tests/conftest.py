import os
import subprocess
import sys
from pathlib import Path

import pytest

from scalemark.machine import gpus, mxnet_env
from tests import planting

ROOT = Path(__file__).resolve().parents[1]


def pytest_itemcollected(item):
    if {"scalemark", "mxnet", "on_cards", "on_cores", "browser"} & set(item.fixturenames):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus.inventory().gpus:
        pytest.skip("needs an NVIDIA GPU")


class Scalemark:
    """The real command, in a process of its own, working in the test's folder."""

    def __init__(self, folder):
        self.folder = folder
        self.runners = ROOT / "runners"
        # A command to run it under, such as `ip netns exec NAME`.
        self.prefix = []

    def start(self, *arguments, **variables):
        path = os.pathsep.join([str(ROOT / "src"), str(self.runners)])
        return subprocess.Popen(
            [*self.prefix, sys.executable, "-m", "scalemark", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": path, "COLUMNS": "120", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments, status=0, **variables):
        return self.finish(self.start(*arguments, **variables), status)

    @staticmethod
    def finish(process, status=0):
        with process:
            try:
                out, err = process.communicate(timeout=600)
            finally:
                process.kill()
        assert process.returncode == status, f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def plant(self, module, code):
        """From now on, each worker runs `code` once it has imported `scalemark_runners.<module>`.

        The module's namespace is its globals, so it can wrap or replace a function or a method.
        """
        self.runners = planting.plant(self.runners, self.folder / "planted", module, code)

    def unplant(self):
        self.runners = ROOT / "runners"


@pytest.fixture(scope="session", autouse=True)
def node_key_outside_the_home_folder(tmp_path_factory):
    os.environ["SCALEMARK_KEY_FILE"] = str(tmp_path_factory.mktemp("nodes") / "key")


@pytest.fixture
def scalemark(tmp_path):
    return Scalemark(tmp_path)


@pytest.fixture(scope="session")
def mxnet():
    """MXNet's CPU interpreter. It is an error for it to be missing: `make test` builds it."""
    return mxnet_env.ensure("cpu")
