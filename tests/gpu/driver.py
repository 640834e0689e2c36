"""`make gpu-check`: run every check that there is time for, and leave one file about them."""

import argparse
import os
import platform
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from scalemark.catalog import secrets
from scalemark.catalog.hardware import Machine, why_no_gpu
from scalemark.machine.survey import environment, survey
from tests.gpu import outcomes
from tests.gpu.checks import Check, all_checks
from tests.gpu.outcomes import FAILED, NOT_REACHED, PASSED, SKIPPED
from tests.gpu.report import Result, private, tally, text_of

ROOT = Path(__file__).resolve().parents[2]
MINUTES = 9
# For Python's start, for stopping the last checks, and for writing the file.
SPARE_SECONDS = 20
# After Ctrl-C's signal, a check has this long to remove its temporary files.
GRACE_SECONDS = 5
# A check that hangs must leave time for the others.
MOST_OF_THE_TIME = 0.5
# What checks need to run side by side: each has up to two ranks on the card, and a manager.
CORES_PER_CHECK = 3
CARD_MB_PER_CHECK = 4000
HOST_GB_PER_CHECK = 8
MOST_AT_ONCE = 6
KEPT_LOGS = 4
PACKAGES = ("torch", "torchvision", "triton", "numpy", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


class Driver:
    def __init__(
        self, checks: Sequence[Check], seconds: float, out: Path, facts: dict[str, object]
    ) -> None:
        self.results = {check: Result(check) for check in checks}
        self._deadline = time.monotonic() + seconds
        self._limit = seconds * MOST_OF_THE_TIME
        self._out, self._facts = out, facts
        self._writing = threading.Lock()
        self.interrupted = threading.Event()

    def run(self, core_sets: Sequence[Sequence[int]]) -> None:
        """The untimed checks side by side, each on a set of cores. Then the timed ones, alone."""
        self._save()
        free: queue.SimpleQueue[Sequence[int]] = queue.SimpleQueue()
        for cores in core_sets:
            free.put(cores)

        def on_free_cores(check: Check) -> None:
            cores = free.get()
            try:
                # On Linux this binds only the calling thread, and the processes that it starts.
                os.sched_setaffinity(0, cores)
                self._attempt(check)
            finally:
                free.put(cores)

        with ThreadPoolExecutor(len(core_sets)) as pool:
            list(pool.map(on_free_cores, [check for check in self.results if not check.timed]))
        for check in [check for check in self.results if check.timed]:
            self._attempt(check)

    def _attempt(self, check: Check) -> None:
        if self._is_over():
            return
        with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as folder:
            result = self._result_of(check, Path(folder))
        with self._writing:
            self.results[check] = result
            self._save()
            print(private(result.line), flush=True)

    def _is_over(self) -> bool:
        return self.interrupted.is_set() or time.monotonic() >= self._deadline

    def _save(self) -> None:
        self._out.write_text(text_of(self._facts, list(self.results.values())), encoding="utf-8")

    def _result_of(self, check: Check, folder: Path) -> Result:
        start = time.monotonic()
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *_arguments(check, folder)],
                cwd=ROOT,
                env=os.environ | {outcomes.FILE_VARIABLE: str(folder / "outcomes")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        while process.poll() is None and not self._is_over():
            if time.monotonic() - start > self._limit:
                break
            time.sleep(0.1)
        exit_status, out_of_time = process.poll(), self._is_over()
        _stop(process)
        tests = outcomes.read(folder / "outcomes")
        status, reason = _judged(exit_status, out_of_time, [each for each, _ in tests.values()])
        logs = {}
        if status == FAILED or check.timed or exit_status is None:
            logs["output"] = (folder / "output").read_text(errors="replace")
        if status == FAILED:
            logs |= _worker_logs(folder)
        return Result(check, status, reason, time.monotonic() - start, tests, logs)


def _arguments(check: Check, folder: Path) -> list[str]:
    if "pytest" in check.arguments[:2]:
        plugins = ["-p", "tests.gpu.outcomes", "-p", "no:cacheprovider"]
        return [*check.arguments, *plugins, "-q", "--tb=short", f"--basetemp={folder / 'tests'}"]
    if "scalemark" in check.arguments[:2] and "--out" not in check.arguments:
        return [*check.arguments, "--out", str(folder / "run")]
    return list(check.arguments)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Workers have groups of their own, and end when their manager does."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver cannot be killed.
        process.wait(GRACE_SECONDS)


def _judged(exit_status: int | None, out_of_time: bool, tests: list[str]) -> tuple[str, str]:
    if FAILED in tests:
        return FAILED, f"{tests.count(FAILED)} of {len(tests)} tests"
    if exit_status is None and out_of_time:
        return NOT_REACHED, "stopped before its end"
    if exit_status is None:
        return FAILED, "it hung, or was too slow for its half of the time"
    if exit_status:
        return FAILED, f"exit status {exit_status}"
    if SKIPPED in tests:
        status = PASSED if PASSED in tests else SKIPPED
        return status, f"{tests.count(SKIPPED)} of {len(tests)} tests skipped"
    return PASSED, ""


def _worker_logs(folder: Path) -> dict[str, str]:
    """Those with an error in them, or else the newest, as after a hang."""
    paths = sorted(folder.rglob("*.log"), key=lambda path: path.stat().st_mtime, reverse=True)
    logs = {str(path.relative_to(folder)): path.read_text(errors="replace") for path in paths}
    names = sorted(filter(logs.get, logs), key=lambda name: "error" not in logs[name].lower())
    return {name: logs[name] for name in names[:KEPT_LOGS]}


def core_sets(machine: Machine) -> list[Sequence[int]]:
    """One for each check that can run beside the others."""
    cores, card = machine.cores[: machine.core_budget], machine.cards[0]
    count = min(
        len(cores) // CORES_PER_CHECK,
        card.memory_mb // CARD_MB_PER_CHECK,
        int(min(machine.memory_gb / HOST_GB_PER_CHECK, MOST_AT_ONCE)),
    )
    if count < 2 or card.exclusive:
        return [cores]
    return [cores[first::count] for first in range(count)]


def _facts(machine: Machine, sweep_options: Sequence[str]) -> dict[str, object]:
    versions = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "system": platform.platform(),
        **environment(machine),
        "packages": versions,
        "free /dev/shm, MB": machine.free_shm_mb,
        "the sweep's options": secrets.masked(shlex.join(sweep_options)),
    }


def exit_status_of(results: Sequence[Result]) -> int:
    """Only a speed may be left unmeasured."""
    unproven = (result.status == NOT_REACHED and not result.check.timed for result in results)
    return 1 if any(unproven) or any(result.status == FAILED for result in results) else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=MINUTES)
    parser.add_argument("--report", type=Path, default=ROOT / "results" / "gpu-check.txt")
    options, sweep_options = parser.parse_known_args(arguments)
    if not options.minutes >= 1:
        parser.error("MINUTES must be at least 1.")
    machine = survey("auto")
    if not machine.gpus.gpus and not machine.gpus.fault:
        parser.error(f"{why_no_gpu(machine.gpus)}. Try make test.")
    facts, checks = _facts(machine, sweep_options), all_checks(sweep_options)
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.touch()
    except OSError as error:
        parser.error(f"cannot write {options.report}: {error.strerror}.")
    if machine.gpus.fault:
        unusable = Result(Check("The driver", ()), FAILED, machine.gpus.fault)
        options.report.write_text(text_of(facts, [unusable, *map(Result, checks)]), "utf-8")
        print(f"{unusable.line}\nPlease send us {options.report}")
        return 1

    print(f"Checking {machine.cards[0].name} for up to {options.minutes:g} minutes.", flush=True)
    driver = Driver(checks, options.minutes * 60 - SPARE_SECONDS, options.report, facts)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: driver.interrupted.set())
    driver.run(core_sets(machine))
    results = list(driver.results.values())
    if left := [result.check.name for result in results if result.status == NOT_REACHED]:
        print(f"Not reached: {'; '.join(left)}. For more time: make gpu-check MINUTES=20")
    print(f"{tally(results)}. Please send us {options.report}")
    return 130 if driver.interrupted.is_set() else exit_status_of(results)


if __name__ == "__main__":
    sys.exit(main())
