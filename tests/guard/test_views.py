"""Both kinds of view behave as the real files would, and change none of them."""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from scalemark.launch.caches import caches
from tests.conftest import ROOT
from tests.forbid import without
from tests.snapshot import snapshot

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
# Without this capability, root needs a user namespace as any other user does.
UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_admin"] if os.geteuid() == 0 else []
FIRST_LANDLOCK = f"""
import os, runpy, sys
runpy.run_path("{ROOT}/runners/scalemark_runners/guard/landlock.py")["restrict"](["/"], version=1)
os.execv(sys.argv[1], sys.argv[1:])
"""
PREFIXES = {
    "overlay": [],
    "user namespace": UNPRIVILEGED,
    "Landlock": without("namespaces"),
    "Landlock of Linux 5.13": [sys.executable, "-c", FIRST_LANDLOCK, *without("namespaces")],
}


@pytest.fixture(params=PREFIXES)
def in_view(request, tmp_path):
    def run(folder, *command, status=0):
        path = os.pathsep.join([str(ROOT / "src"), str(ROOT / "runners")])
        done = subprocess.run(
            [*PREFIXES[request.param], sys.executable, HERE / "in_view.py", *command],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )
        if "Landlock" not in request.param and "Landlock" in done.stderr:
            pytest.skip("this machine allows no overlay")
        assert done.returncode == status, done.stderr
        assert "Landlock" not in request.param or "Landlock" in done.stderr
        return done.stdout

    return run


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project, v2: é"
    (folder / "out").mkdir(parents=True)
    (folder / "out" / "best.pt").write_text("a week of training")
    return folder


def test_random_changes_look_as_they_would_on_a_real_copy(in_view, project, tmp_path):
    seeds = int(os.getenv("SEEDS", "25"))
    for seed in range(seeds):
        (project / f"{seed}/d/e").mkdir(parents=True)
        (project / f"{seed}/link").symlink_to("d")
        for name in ("a", "b", "d/a", "d/e/a"):
            (project / f"{seed}/{name}").write_text(f"old {name}")
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    command = [sys.executable, HERE / "random_changes.py", str(seeds)]
    expected = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=True).stdout
    before = snapshot(project)
    lines = in_view(project, *command).splitlines()
    for line, right in zip(lines, expected.splitlines(), strict=True):
        assert line == right
    assert snapshot(project) == before


OTHER_WRITERS = """
import os, sqlite3, subprocess, sys, tempfile
from pathlib import Path
with sqlite3.connect("runs.db") as db:
    db.execute("insert into best values (2)")
print(sqlite3.connect("runs.db").execute("select sum(loss) from best").fetchone()[0])
os.system("mkdir -p new/deep && mv out/best.pt new/deep && cp -r new again && rm -rf out")
print(Path("again/deep/best.pt").read_text(), os.path.exists("out"))
child = "import sys; open(sys.argv[1], 'a').write(' and a child')"
subprocess.run([sys.executable, "-c", child, sys.argv[1]], check=True)
print(Path(sys.argv[1]).read_text())
with tempfile.NamedTemporaryFile("r") as file:
    subprocess.run(["sh", "-c", f"echo temporary > {file.name}"], check=True)
    print(file.read().strip())
os.system("echo shell >> runs.db")
os.fchmod(os.open("runs.db", os.O_RDONLY), 0o400)
import ctypes
ctypes.CDLL(None).truncate(b"runs.db", ctypes.c_long(0))
subprocess.run(["true"], cwd="new/deep", check=True)
from multiprocessing.connection import Listener
Listener().close()
"""


def test_sqlite_children_and_other_folders_are_covered_afresh_each_time(in_view, project, tmp_path):
    with sqlite3.connect(project / "runs.db") as db:
        db.executescript("create table best (loss); insert into best values (1)")
    elsewhere = tmp_path / "elsewhere.log"
    elsewhere.write_text("old")
    before = snapshot(project)
    for _ in range(2):
        lines = in_view(project, sys.executable, "-c", OTHER_WRITERS, elsewhere).splitlines()
        assert lines == ["3", "a week of training False", "old and a child", "temporary"]
    assert (snapshot(project), elsewhere.read_text()) == (before, "old")


def test_caches_and_writable_folders_keep_their_writes_and_no_others(in_view, project, tmp_path):
    code = """
import os, pathlib
cache = pathlib.Path(os.environ["XDG_CACHE_HOME"])
for folder in (cache / "torch/hub", cache, pathlib.Path("data"), pathlib.Path("data/../out")):
    (folder / "new").write_text("downloaded")
os.rename("out/best.pt", "data/best.pt")
"""
    in_view(project, "--writable", "data", sys.executable, "-c", code)
    kept = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("new")}
    assert kept == {"cache/torch/hub", f"{project.name}/data"}
    assert (project / "data/best.pt").read_text() == (project / "out/best.pt").read_text()


def test_a_data_set_mapped_for_writing_is_not_copied(in_view, project):
    with (project / "tokens.bin").open("wb") as file:
        file.truncate(1 << 30)
    code = """
import json, os, numpy, subprocess
tokens = numpy.memmap("tokens.bin")
tokens[5] = 7
view = json.loads(os.environ["SCALEMARK_VIEW"])["folder"]
found = subprocess.run(["find", view, "-name", "tokens.bin"], capture_output=True, text=True)
print(tokens[5], found.stdout.split())
"""
    assert in_view(project, sys.executable, "-c", code) == "7 []\n"
    with (project / "tokens.bin").open("rb") as file:
        assert file.read(8) == bytes(8)


@pytest.mark.parametrize("variable", ["HF_HOME", "TORCH_HOME", "HF_DATASETS_CACHE"])
def test_a_variable_opens_only_a_folder_that_is_a_cache(variable, project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    (project / "datasets").mkdir()
    (tmp_path / "disk" / "datasets").mkdir(parents=True)
    (tmp_path / "hf_cache").mkdir()
    before = snapshot(project)
    for folder, opened in [(project, False), ("../disk", False), ("../hf_cache", True)]:
        monkeypatch.setenv(variable, str(folder))
        assert any(path.is_relative_to(tmp_path) for path in caches()) == opened
    assert snapshot(project) == before
