"""The real worker script, running small tasks that need no framework."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from scalemark.launch import processes
from scalemark.launch.processes import Order, StallDetector, run_processes
from scalemark_runners import protocol
from scalemark_runners.protocol import Job

TASK = """
import os, signal, subprocess, time
from scalemark_runners import pulse

def run(job):
    scope = dict(globals(), job=job)
    exec(job.extra["code"], scope)
    return scope.get("result")
"""
SLEEP = "time.sleep(60)"


@pytest.fixture
def orders(tmp_path, monkeypatch):
    package = shutil.copytree(protocol.WORKER_SCRIPT.parent, tmp_path / "scalemark_runners")
    (package / "tasks/scripted.py").write_text(TASK)
    monkeypatch.setattr(protocol, "WORKER_SCRIPT", package / "worker.py")

    def build(*codes):
        jobs = [Job("scripted", "", rank=n, extra={"code": code}) for n, code in enumerate(codes)]
        return [Order(f"rank-{j.rank}", Path(sys.executable), j, dict(os.environ)) for j in jobs]

    return build


@pytest.fixture
def launch(orders, tmp_path):
    return lambda *codes, timeout=30: run_processes(orders(*codes), tmp_path, tmp_path, timeout)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_come_in_order_and_nothing_is_left_open(launch):
    before = psutil.Process().num_fds()
    assert launch("time.sleep(0.2); result = 'slow'", "result = 'fast'").results == ["slow", "fast"]
    assert psutil.Process().num_fds() <= before


def test_one_failure_ends_its_waiting_peers(launch):
    before = set(psutil.Process().children())
    failure = launch(SLEEP, "raise ValueError('bad shape')").failure
    assert failure.reason == "rank-1: ValueError: bad shape"
    assert "Traceback" in failure.log.read_text()
    assert set(psutil.Process().children()) <= before


def test_a_clean_exit_with_no_result_is_a_failure(launch):
    assert launch("os._exit(0)").failure.cause == "exited before giving a result."


def test_a_workers_own_children_are_ended(launch):
    (pid,) = launch("result = subprocess.Popen(['sleep', '60']).pid").results
    assert eventually(lambda: is_gone(pid))


def test_a_python_that_cannot_start_is_a_failure(orders, tmp_path):
    order = replace(orders("")[0], python=tmp_path / "missing")
    assert "cannot start" in run_processes([order], tmp_path, tmp_path, 30).failure.cause


def test_a_slow_launch_times_out(launch):
    assert launch(SLEEP, timeout=0.2).failure.reason.startswith("timed out after 0.2 s")


def test_a_stall_names_the_rank_that_is_behind_and_logs_its_stack(launch, monkeypatch):
    monkeypatch.setattr(processes, "STALL_SECONDS", 1.5)
    monkeypatch.setattr(processes, "STALL_FACTOR", 0)
    failure = launch(f"pulse.beat(); pulse.beat(); {SLEEP}", f"pulse.beat(); {SLEEP}").failure
    assert failure.reason.startswith("rank-1: hung")
    assert "scripted.py" in failure.log.read_text()


def test_a_stopped_process_is_named(launch, monkeypatch):
    monkeypatch.setattr(processes, "STOPPED_SECONDS", 0.2)
    failure = launch(SLEEP, "os.kill(os.getpid(), signal.SIGSTOP)").failure
    assert failure.reason == "rank-1: hung: the process was stopped by a signal"


def test_slow_steps_earn_a_longer_wait():
    quick, slow = StallDetector(0), StallDetector(0)
    quick.stalled_for(1, 1)
    slow.stalled_for(1, 60)
    assert [quick.stalled_for(1, now) for now in (90, 92)] == [None, 91]
    assert [slow.stalled_for(1, now) for now in (659, 661)] == [None, 601]


def test_a_worker_dies_with_a_manager_that_is_killed(orders, tmp_path):
    job, log = tmp_path / "job", tmp_path / "log"
    protocol.write_json(job, orders(f"print('ready', flush=True); {SLEEP}")[0].job)
    # `sleep` stands for the manager: all that ties the two is its end of the pipe.
    with subprocess.Popen(["sleep", "60"], stdout=subprocess.PIPE) as manager, log.open("w") as out:
        command = [sys.executable, protocol.WORKER_SCRIPT, job]
        worker = subprocess.Popen(command, stdin=manager.stdout, stdout=out, start_new_session=True)
        was_running = eventually(log.read_text)
        manager.kill()
    assert was_running and worker.wait(20) == -9
