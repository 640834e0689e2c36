import shlex
import shutil
import subprocess
from os import environ
from pathlib import Path

import pytest


def arguments_of(*words):
    printed = subprocess.check_output(
        ["make", "-n", *words],
        cwd=Path(__file__).parents[2],
        env={"PATH": environ["PATH"]},
        text=True,
    )
    return shlex.split(printed.replace("\\\n", "").splitlines()[-1])[1:]


def test_bench_hands_over_an_awkward_path_as_one_word():
    path = "/my data/it's $HOME, (really)"
    words = arguments_of("bench", "GPUS=8", f"DATA={path}", "ARGS=--repeats 2")
    assert words == ["run", "default", "--devices", "8", "--data", path, "--repeats", "2"]


@pytest.mark.parametrize("target", ["bench", "nightly"])
def test_make_does_not_echo_a_script(target, tmp_path):
    (tmp_path / "scalemark").symlink_to(shutil.which("true"))
    command = ["make", target, "READY=", f"BIN={tmp_path}", "SCRIPT=python t.py --token abc123"]
    assert b"abc123" not in subprocess.check_output(command, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("target", ["bench", "nightly"])
def test_a_script_is_handed_over_as_it_was_typed(target):
    script = "python t.py -b {per_device_batch} --name 'a, b' $HOME $(error expanded)"
    words = arguments_of(target, f"SCRIPT={script}")
    assert words[words.index("--script") + 1] == script
