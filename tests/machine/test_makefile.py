import shlex
import subprocess
from os import environ
from pathlib import Path


def test_bench_hands_over_an_awkward_path_as_one_word():
    path = "/my data/it's $HOME, (really)"
    command = ["make", "-n", "bench", "GPUS=8", f"DATA={path}", "ARGS=--repeats 2"]
    printed = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env={"PATH": environ["PATH"]}, text=True
    )
    words = shlex.split(printed.splitlines()[-1])
    assert words[1:] == ["run", "default", "--devices", "8", "--data", path, "--repeats", "2"]
