"""One night: check the machine and the training, measure, and gate against the baselines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console

from scalemark.analysis.comparison import Comparison, Decision, compare
from scalemark.analysis.doubts import doubtful, too_noisy
from scalemark.analysis.judgement import Verdict
from scalemark.analysis.significance import Policy
from scalemark.catalog.secrets import hidden
from scalemark.catalog.workloads import workload_named
from scalemark.commands.doctor import examine
from scalemark.commands.progress import say
from scalemark.commands.request import Request
from scalemark.commands.sweep import plan_only, sweep
from scalemark.commands.verification import verify
from scalemark.errors import UsageError
from scalemark.plan.cells import Cell
from scalemark.report import comparison as report
from scalemark.report import doctor, verification
from scalemark.report.build import write_reports
from scalemark.report.markdown import escape
from scalemark.report.terminal import print_run
from scalemark.store import baselines
from scalemark.store import folder as store
from scalemark.store.records import Run
from scalemark.text import counted
from scalemark_runners.protocol.files import write_json

# Nobody is waiting, and a cold disk must not fail the night.
DOCTOR_SECONDS = 300
# Each round doubles the launches of a doubtful trial.
MORE_ROUNDS = 2
ACCEPT = "If the change is intended, run again with ACCEPT=1."
STEADIER = "Raise --repeats, or use a quieter machine."


@dataclass(frozen=True)
class Night:
    folder: Path
    outcome: Decision
    conclusion: str
    comparisons: dict[str, Comparison] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.outcome is Decision.PASSED


def verification_of(request: Request, cells: list[Cell]) -> Request:
    """Check what will be timed. A user's own model has no reference to be checked against."""
    workloads = {cell.workload for cell in cells if not workload_named(cell.workload).is_users}
    flags = {
        "device_type": cells[0].device_type,
        "devices": [1, max(cell.devices // cell.nodes for cell in cells)],
        "workloads": sorted(workloads or {"resnet8-cifar10"}),
        "runners": sorted({cell.runner for cell in cells}),
    }
    return Request(
        None, flags, request.out, mxnet_python=request.mxnet_python, python=request.python
    )


def check_and_measure(request: Request, console: Console) -> str:
    """Give the step that failed, and why, if one did."""
    rows = plan_only(request)[1]
    cells = [row.cell for row in rows if row.trial]
    if not cells:
        raise UsageError(f"no cell of this suite can run. The first: {rows[0].reason}.")
    if cells[0].is_script:
        # It has its own framework, and no reference. Its launches check that the replicas agree.
        return _measure(request, console)
    checkup = examine(
        cells[0].device_type,
        request.mxnet_python,
        False,
        DOCTOR_SECONDS,
        request.out,
        request.python,
    )
    doctor.show(checkup, console)
    if checkup.complaints(False):
        return "The doctor step failed, and nothing was measured."
    verified = verify(verification_of(request, cells), knobs=False)
    verification.show(verified, console)
    if verified.complaints:
        return "The verify step failed, and nothing was measured."
    return _measure(request, console)


def measure_again(request: Request, console: Console, trials: tuple[str, ...]) -> str:
    say(f"\nThe result is in doubt. Measuring {counted(len(trials), 'trial')} again.")
    return _measure(replace(request, resume=True, again=trials), console)


def _measure(request: Request, console: Console) -> str:
    done = sweep(replace(request, strict=True))
    if done.run:
        print_run(done.run, write_reports(done.folder, done.run), console, done.folder)
    if done.interrupted:
        raise KeyboardInterrupt
    return " ".join(["The run step failed.", *done.complaints]) if done.complaints else ""


def spend_night(
    measure: Callable[[], str],
    again: Callable[[tuple[str, ...]], str],
    folder: Path,
    state: Path,
    policy: Policy,
    accept: bool = False,
) -> Night:
    """`measure` fills the folder, and `again` adds launches to it. Each says what failed."""
    with store.claimed(state, baselines.CONTENTS):
        # Read first, so that a damaged baseline does not cost a night's measuring.
        kept = {} if accept else baselines.read(state)
        bases = _distinct_runs(kept)
        failed = measure()
        if failed and not (folder / store.MANIFEST).exists():
            return Night(folder, Decision.FAILED, failed)
        # Two baselines are two chances of a false alarm.
        each = replace(policy, false_alarms=policy.false_alarms / max(1, len(bases)))
        for rounds in range(MORE_ROUNDS + 1):
            run = store.read_run(folder)
            found = {f"Against the {role}": compare(old, run, each) for role, old in bases.items()}
            # A run that cannot be judged against itself is no use to the nights after it.
            evidence = list(found.values()) or [compare(run, run, policy)]
            trials = doubtful(run, evidence, regressions=rounds == 0)
            if failed or not trials or rounds == MORE_ROUNDS:
                break
            failed = again(trials)
        if failed:
            return Night(folder, Decision.FAILED, failed, found)
        if objection := _objection(found) if found else _unfit(evidence[0]):
            return Night(folder, *objection, found)
        baselines.keep(state, folder, kept.get(baselines.ANCHOR))
    if kept:
        conclusion = "Nothing regressed. This is now the last good run."
    else:
        why = "Accepted without a comparison." if accept else "There was no baseline yet."
        conclusion = f"{why} This run is now the anchor and the last good run."
    return Night(folder, Decision.PASSED, conclusion, found)


def _distinct_runs(kept: dict[str, Path]) -> dict[str, Run]:
    if len(set(kept.values())) == 1:
        kept = {baselines.LAST_GOOD: kept[baselines.LAST_GOOD]}
    try:
        return {role: store.read_run(path) for role, path in kept.items()}
    except UsageError as error:
        raise UsageError(f"a baseline is unreadable; ACCEPT=1 starts afresh. {error}") from None


def _objection(comparisons: dict[str, Comparison]) -> tuple[Decision, str] | None:
    for title, comparison in comparisons.items():
        if comparison.regressed or comparison.obstacles:
            return Decision.FAILED, f"{title}: {report.headline(comparison)} {ACCEPT}"
        # Letting it pass would leave these cells unguarded from now on.
        rates = [ruling.throughput for ruling in comparison.rulings]
        if any(rate.base and rate.verdict is Verdict.INCOMPARABLE for rate in rates):
            return Decision.FAILED, f"{title}: the settings of some cells have changed. {ACCEPT}"
    for title, comparison in comparisons.items():
        if not comparison.passed:
            return Decision.UNDECIDED, f"{title}: {report.headline(comparison)} {STEADIER}"
    return None


def _unfit(against_itself: Comparison) -> tuple[Decision, str] | None:
    names = ", ".join(report.name_of(ruling.cell) for ruling in too_noisy(against_itself))
    if against_itself.passed and not names:
        return None
    reason = "This run is too noisy, or has too few launches, to be a baseline"
    return Decision.UNDECIDED, f"{reason}: {names or 'no cell has a rate'}. {STEADIER}"


def write_summary(night: Night) -> None:
    """`summary.md` for the job's page, and the comparisons for programs."""
    blocks = [f"# Nightly {night.outcome}\n"]
    blocks.append(escape(hidden(night.conclusion)) + "\n")
    blocks += [report.as_markdown(found, title) for title, found in night.comparisons.items()]
    if (night.folder / "scaling.md").exists():
        lines = (night.folder / "scaling.md").read_text(encoding="utf-8").splitlines()
        # A job's page cannot reach the images beside the file.
        blocks.append("".join(f"{line}\n" for line in lines if not line.startswith("![")))
    night.folder.mkdir(parents=True, exist_ok=True)
    (night.folder / "summary.md").write_text("\n".join(blocks), encoding="utf-8")
    if night.comparisons:
        found = {title: report.as_json(value) for title, value in night.comparisons.items()}
        write_json(night.folder / "compare.json", found, indent=1)
        junit = report.as_junit(night.comparisons)
        (night.folder / "compare.xml").write_text(junit, encoding="utf-8")
