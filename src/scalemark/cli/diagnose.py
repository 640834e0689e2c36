"""`scalemark diagnose`."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from scalemark.cli import options, output
from scalemark.launch.nodes import Nodes


@options.with_suite_options()
def diagnose(
    flags: dict[str, Any],
    nodes: Nodes,
    suite: options.SuiteName = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Try the advice, and show the gain.")
    ] = False,
    trace: Annotated[
        bool, typer.Option("--trace", help="Save the framework's own profiler trace.")
    ] = False,
    out: options.Out = None,
    strict: options.Strict = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    mxnet_python: options.MxnetPython = None,
) -> None:
    """Say where the lost time goes. Here --repeats counts rounds of the experiments."""
    from scalemark.commands import diagnosis
    from scalemark.commands.request import Request, resolve
    from scalemark.plan.planner import row_for
    from scalemark.report.waterfall import waterfall_lines

    request = Request(suite, flags, out, strict, mxnet_python=mxnet_python, nodes=nodes)
    complaints: list[str] = []
    if dry_run:
        resolved = resolve(request)
        machine = replace(resolved.machine, nodes=nodes.count)
        series = diagnosis.series_of(request, resolved, machine)
        cell, _ = diagnosis.largest_runnable([row_for(each, machine, None) for each in series])
        findings = {"cell": asdict(cell)}
        lines = [f"Would diagnose {cell.label}, {cell.scaling} scaling, on {cell.device_type}."]
    else:
        findings, complaints = diagnosis.diagnose(request, confirm, trace)
        lines = list(waterfall_lines(findings))
    if json:
        output.print_json(findings)
    else:
        output.stdout().print("\n".join(lines))
    output.finish(complaints)
