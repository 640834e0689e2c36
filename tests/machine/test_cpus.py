import os
import subprocess
import sys

import pytest

from scalemark.machine import cpus

V2 = "0::/jobs/one"
V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {}, None),
        (V2, {"jobs/one/cpu.max": "max 100000"}, None),
        (V2, {"jobs/one/cpu.max": "250000 100000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"jobs/one/cpu.max": "800000 100000", "jobs/cpu.max": "300000 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_quota_counts_in_whole_cores(tmp_path, membership, files, cores):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpus.quota_cores(tmp_path) == cores


def test_hyperthread_siblings_come_last(tmp_path):
    pairs = {0: "0-1", 1: "0-1", 2: "2-3", 3: "2-3"}
    write(
        tmp_path / "sys/devices/system/cpu",
        {f"cpu{core}/topology/thread_siblings_list": pair for core, pair in pairs.items()},
    )
    assert cpus.spread([0, 1, 2, 3], tmp_path) == [0, 2, 1, 3]
    assert cpus.spread([1, 2, 3], tmp_path) == [1, 2, 3]


def test_a_pinned_process_sees_only_its_core():
    core = max(os.sched_getaffinity(0))
    code = (
        f"import os, sys; sys.path[:0] = {sys.path}; os.sched_setaffinity(0, [{core}]);"
        "from scalemark.machine import cpus; print(cpus.usable_cores(), cpus.describe()['cores'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"[{core}] 1\n"
