"""`make diagnose-score`: plant faults on two cores, and count how often `diagnose` names them."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from scalemark.machine.cpus import usable_cores
from scalemark.store.folder import new_folder

ROUNDS, PASS_MARK = 3, 0.9
DELAY_MS, DELAY_WITHIN = 64, 0.2
FILE = Path(__file__).with_name("workloads.py")

# name: (options, the causes that must be found, with the verdict first; none for a control)
CASES = {
    "slow-data": (["--workload", f"{FILE}:slow_data"], ["input"]),
    "tiny-batch": (["--workload", f"{FILE}:recurrent", "--global-batch", "4"], ["small-batch"]),
    "wide-model": (["--workload", f"{FILE}:wide", "--per-device-batch", "4"], ["communication"]),
    "slow-forward": (["--workload", f"{FILE}:slow_forward"], ["straggler"]),
    "slow-backward": (["--workload", f"{FILE}:slow_backward"], ["straggler"]),
    "busy-core": (["--workload", f"{FILE}:sound"], ["straggler"]),
    "two-faults": (["--workload", f"{FILE}:slow_data_and_forward"], ["input", "straggler"]),
    "control-own": (["--workload", f"{FILE}:sound", "--per-device-batch", "64"], []),
    "control-resnet": (["--workload", "resnet8-cifar10", "--per-device-batch", "96"], []),
}
KNOWN_DELAYS = ("slow-data", "slow-forward", "slow-backward")


@contextmanager
def busy(core):
    """Spins on the core until it is ended, or this process is."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            yield
        finally:
            process.kill()


def diagnose(options, out):
    command = [sys.executable, "-m", "scalemark", "diagnose", "--json", "--out", out]
    command += ["--device-type", "cpu", "--devices", "2", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    folder = new_folder("diagnose-score")
    right = false_alarms = delays_missed = 0
    for round_ in range(ROUNDS):
        for name, (options, causes) in CASES.items():
            out = folder / f"{name}-{round_}"
            if name == "busy-core":
                with busy(usable_cores()[round_ % 2]):
                    found = diagnose(options, out)
            else:
                found = diagnose(options, out)
            verdict = causes[0] if causes else "healthy"
            correct = found["verdict"] == verdict and set(causes) <= set(found["findings"])
            right += correct
            false_alarms += bool(found["findings"] and not causes)
            line = f"{name:<15} {'right' if correct else 'WRONG'}  {found['verdict']:<14}"
            if name in KNOWN_DELAYS:
                recovered = found["losses_ms"][verdict]
                delays_missed += abs(recovered / DELAY_MS - 1) > DELAY_WITHIN
                line += f"{recovered:.1f} ms of {DELAY_MS} planted"
            print(line, flush=True)
    total = ROUNDS * len(CASES)
    print(f"{right} of {total} right; {false_alarms} controls given a fault; ", end="")
    print(f"{delays_missed} delays off by more than {DELAY_WITHIN:.0%}. Records: {folder}")
    return right < PASS_MARK * total or bool(false_alarms or delays_missed)


if __name__ == "__main__":
    sys.exit(main())
