import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.forbid import without
from tests.snapshot import snapshot

SCRIPT = Path(__file__).with_name("keeps_checkpoints.py")
MACHINES = pytest.mark.parametrize("forbidden", [(), ("namespaces",)], ids=["overlay", "Landlock"])


@pytest.fixture
def out(tmp_path_factory):
    """Not below the folder that the command runs in."""
    folder = tmp_path_factory.mktemp("checkpoints")
    torch.save({"epoch": 7}, folder / "epoch-7.pt")
    (folder / "logs").mkdir()
    (folder / "logs" / "train.log").write_text("epoch 7")
    return folder


def run(command, *more):
    return "run", "--script", command, "--devices", 1, "--device-type", "cpu", "--warmup", 2, *more


@MACHINES
def test_each_launch_resumes_from_the_same_checkpoint(scalemark, out, forbidden):
    before, scalemark.prefix = snapshot(out), without(*forbidden)
    done = scalemark(*run(f"{sys.executable} {SCRIPT} {out}", "--steps", 4, "--repeats", 2))
    assert done.stderr.count("Your files are protected") == 1
    assert len(list(scalemark.folder.glob("results/*/launches/*.json"))) == 2
    assert snapshot(out) == before


@pytest.mark.thorough
@MACHINES
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_changes_when_the_manager_is_ended(scalemark, out, forbidden, number, status):
    before, scalemark.prefix = snapshot(out), without(*forbidden)
    manager = scalemark.start(*run(f"{sys.executable} {SCRIPT} {out}", "--steps", 500_000))
    while manager.poll() is None:
        if any("saved" in log.read_text() for log in scalemark.folder.rglob("*.log")):
            manager.send_signal(number)
            break
        time.sleep(0.1)
    scalemark.finish(manager, status)
    time.sleep(1)
    assert snapshot(out) == before


def test_with_no_protection_nothing_starts_unless_it_is_asked_for(scalemark):
    scalemark.prefix = without("namespaces", "landlock")
    done = scalemark(*run("touch started"), status=1)
    assert "--in-place" in done.stderr and "Landlock" in done.stderr
    assert not list(scalemark.folder.iterdir())
    done = scalemark(*run("touch started", "--in-place"), status=1)
    assert "not protected" in done.stderr and (scalemark.folder / "started").exists()


def test_a_refused_write_has_a_remedy(scalemark):
    scalemark.prefix = without("namespaces")
    done = scalemark(*run("sh -c 'echo new > train.log'"), status=1)
    assert "--writable" in done.stderr and not (scalemark.folder / "train.log").exists()


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare, to make a small disk")
def test_a_full_temporary_disk_is_named(scalemark, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    small = 'mount -t tmpfs -o size=32M tmpfs "$TMPDIR" && exec "$@"'
    scalemark.prefix = ["unshare", "-Urm", "sh", "-c", small, "sh"]
    code = "open('big.pt', 'wb').write(bytes(64 << 20))"
    done = scalemark(*run(f'{sys.executable} -c "{code}"'), status=1, TMPDIR=str(disk))
    assert f"the temporary disk ({disk}) is full" in done.stderr


@pytest.mark.thorough
@MACHINES
def test_a_workload_file_changes_nothing(scalemark, out, forbidden):
    (scalemark.folder / "mine.py").write_text(
        "import pathlib, torch\n"
        f"pathlib.Path('{out}/logs/train.log').write_text('')\n"
        "def build():\n"
        f"    torch.save({{}}, '{out}/epoch-7.pt')\n"
        "    return torch.nn.Linear(3, 2), [(torch.ones(3), 1)] * 64\n"
    )
    before, scalemark.prefix = snapshot(out), without(*forbidden)
    options = "--runner", "torch-ddp", "--devices", "2,", "--scaling", "weak", "--repeats", 1
    scalemark("run", "--workload", "mine.py:build", *options, "--steps", 2, "--device-type", "cpu")
    assert snapshot(out) == before and not (scalemark.folder / "__pycache__").exists()


@pytest.mark.thorough
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a folder to another user")
def test_a_write_below_another_owners_folder_is_redirected(scalemark, out):
    os.chown(out, 12345, 12345)
    out.chmod(0o777)
    (scalemark.folder / "train.py").write_text(
        f"open('{out}/logs/new', 'w')\nraise ValueError('it got past the write')"
    )
    scalemark.prefix = ["setpriv", "--bounding-set=-sys_admin"]
    done = scalemark(*run(f"{sys.executable} train.py"), status=1)
    assert "it got past the write" in done.stdout and not (out / "logs" / "new").exists()


def test_a_script_that_a_service_would_start_is_refused(scalemark):
    (scalemark.folder / "docker").write_text("#!/bin/sh\n")
    (scalemark.folder / "docker").chmod(0o700)
    done = scalemark(*run("env A=1 ./docker run image python train.py"), status=2)
    assert "cannot be protected" in done.stderr
