"""`scalemark audit`: train a script briefly on N devices and on one, and judge what it did."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from scalemark.analysis.audit import AuditReport, audit_of
from scalemark.analysis.audit.case import Case
from scalemark.catalog.runners import SCRIPT
from scalemark.commands import progress
from scalemark.commands.diagnosis import largest_runnable, series_of
from scalemark.commands.launching import check_folder, joined, own_folder
from scalemark.commands.request import Request, resolve
from scalemark.errors import ScalemarkError, UsageError
from scalemark.launch.bench import Bench
from scalemark.launch.processes import Outcome
from scalemark.plan.cells import Cell
from scalemark.plan.keys import KEYS
from scalemark.store.folder import Contents
from scalemark_runners.protocol.files import write_json
from scalemark_runners.protocol.tasks import Audit, Evidence

CONTENTS = Contents("an audit", ("audit.json",), replaces=("logs/audit-*/*.log",))
DEVICES = 2


def audit(request: Request) -> AuditReport:
    request = replace(request, flags={"devices": DEVICES, **request.flags})
    resolved = resolve(request)
    if SCRIPT.name not in resolved.settings.runners:
        raise UsageError('audit needs your command, such as --script "python train.py".')
    counts = KEYS["devices"]([1, *resolved.settings.devices])
    resolved = replace(resolved, settings=replace(resolved.settings, devices=counts))
    with joined(request, resolved, command="audit") as bench:
        check_folder(request, CONTENTS)
        series = series_of(request, resolved, bench.machine)
        many, passed_over = largest_runnable(bench.rows(series))
        if many.devices < 2:
            why = f" That {passed_over[-1].reason}. Try --device-type cpu." if passed_over else ""
            raise UsageError(f"audit needs at least 2 devices.{why}")
        notices = resolved.notices + [
            f"Audited {many.devices} devices, not {row.cell.devices}: {row.reason}."
            for row in passed_over[:1]
        ]
        with own_folder(request, CONTENTS, "audit") as folder:
            timeout, shared = resolved.settings.timeout, bench.scratch / "audit"
            shared.mkdir()
            first = _launch(bench, many, Audit(str(shared)), folder, timeout)
            if first.failure:
                raise ScalemarkError(f"{first.failure}\n{first.failure.traceback}".rstrip())
            (shared / "second").touch()
            seen = first.results[0].observed
            task = Audit(str(shared), seen.global_batch if seen else 0)
            second = _launch(bench, series[-1], task, folder, timeout)
            if second.failure:
                notices.append(f"On one device: {second.failure}")
            case = Case(first.results, second.results)
            if case.replicas != many.devices:
                notices.append(
                    f"The script was given {many.devices} devices, and used {case.replicas}."
                )
            report = audit_of(case, many.workload, notices)
            write_json(folder / "audit.json", report, indent=1)
    progress.say(f"Saved in {folder}")
    return report


def _launch(
    bench: Bench, cell: Cell, task: Audit, folder: Path, timeout: float
) -> Outcome[Evidence]:
    progress.say(f"Watching {cell.label}")
    return bench.launch(cell.trial, task, folder / "logs" / f"audit-{cell.devices}", timeout)
