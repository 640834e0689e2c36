"""The driver of `make gpu-check`, which needs no card to be tested."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from scalemark.catalog.hardware import Gpu, Inventory, Machine
from tests.gpu.checks import Check, all_checks
from tests.gpu.driver import ROOT, Driver, core_sets, exit_status_of
from tests.gpu.outcomes import FAILED, NOT_REACHED, PASSED, SKIPPED

CORES = [sorted(os.sched_getaffinity(0))]
HANG = "import time; time.sleep(600)"


def python(name, code, **more):
    return Check(name, ("-c", code), **more)


def drive(tmp_path, seconds, *checks):
    driver = Driver(checks, seconds, tmp_path / "report.txt", {})
    driver.run(CORES)
    return list(driver.results.values()), (tmp_path / "report.txt").read_text()


def test_it_goes_on_after_a_failure_and_keeps_secrets_out_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    leak = "import os; exit(f\"no card for {os.environ['WANDB_API_KEY']} in {os.environ['HOME']}\")"
    results, text = drive(tmp_path, 600, python("first", leak), python("second", "pass"))
    assert [result.status for result in results] == [FAILED, PASSED]
    assert exit_status_of(results) == 1
    assert "no card for *** in ~" in text and "0123456789abcdef" not in text


def test_a_hang_fails_and_what_the_deadline_cuts_off_is_listed(tmp_path):
    checks = python("hangs", HANG), python("cut short", HANG), python("late", "pass", timed=True)
    results, text = drive(tmp_path, 2, *checks)
    assert [result.status for result in results] == [FAILED, NOT_REACHED, NOT_REACHED]
    assert all(result.line in text for result in results)
    assert (exit_status_of(results[1:]), exit_status_of(results[2:])) == (1, 0)


@pytest.mark.slow
def test_each_test_is_listed_even_if_pytest_dies(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_good(): pass\n"
        "def test_absent(): pytest.skip('needs 2 cards')\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_crash(): os._exit(9)\n"
    )
    check = Check("some", ("-m", "pytest", str(tmp_path / "test_some.py")))
    (result,), text = drive(tmp_path, 600, check)
    statuses = [status for status, _ in result.tests.values()]
    assert statuses == [PASSED, SKIPPED, FAILED, NOT_REACHED]
    assert "test_absent: needs 2 cards" in text and "assert 1 == 2" in text


def test_checks_run_side_by_side_only_where_the_card_admits_it():
    card = Gpu("GPU-0", "H100", 81_559, (9, 0), ())
    machine = Machine("cuda", tuple(range(16)), Inventory((card,)), memory_gb=128)
    sets = core_sets(machine)
    assert len(sets) == 5 and sorted(core for cores in sets for core in cores) == list(range(16))
    exclusive = Inventory((replace(card, exclusive=True),))
    assert core_sets(replace(machine, gpus=exclusive)) == [machine.cores]


@pytest.mark.thorough
def test_every_gpu_test_is_in_exactly_one_check():
    def collected(*arguments):
        command = [sys.executable, *arguments, "--collect-only", "-q"]
        lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
        return [line for line in lines if "::" in line]

    files = [p for p in Path(ROOT, "tests").rglob("test_*.py") if "mark.gpu" in p.read_text()]
    checks = [check for check in all_checks([]) if "pytest" in check.arguments]
    covered = [test for check in checks for test in collected(*check.arguments)]
    assert sorted(covered) == sorted(collected("-m", "pytest", "-m", "gpu", *files))
