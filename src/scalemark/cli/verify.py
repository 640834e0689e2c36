"""`scalemark verify`."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich.table import Table

from scalemark.cli import options, output
from scalemark.launch.nodes import Nodes

# The check fixes these itself.
FIXED = ("scaling", "global_batch", "data", "steps", "warmup", "precision", "cuda_graphs")


@options.with_suite_options(without=FIXED)
def verify(
    flags: dict[str, Any],
    nodes: Nodes,
    knobs: Annotated[
        bool | None,
        typer.Option(help="Check the knobs too. The default, unless workload or runner is given."),
    ] = None,
    out: options.Out = None,
    strict: options.Strict = False,
    json: options.Json = False,
    mxnet_python: options.MxnetPython = None,
) -> None:
    """Prove that the runners do the same training."""
    from scalemark.commands import verification
    from scalemark.commands.request import Request

    request = Request(None, flags, out, strict, mxnet_python=mxnet_python, nodes=nodes)
    if knobs is None:
        knobs = not flags.keys() & {"workloads", "runners"}
    findings, complaints = verification.verify(request, knobs)
    if json:
        output.print_json(findings)
    else:
        _show(findings)
    output.finish(complaints)


def _show(findings: dict[str, Any]) -> None:
    from scalemark.analysis.equivalence import TOLERANCE

    console = output.stdout()
    devices = "CPU cores" if findings["device_type"] == "cpu" else "GPUs"
    console.print(
        f"On {devices}, in float64: the largest relative error in logits, loss, gradients and "
        f"weights, against one plain process. The tolerance is {TOLERANCE:g}."
    )
    tables: dict[str, Table] = {}
    for check in findings["checks"]:
        if check["workload"] not in tables:
            table = Table(title=f"\n{check['workload']}", title_justify="left", box=None)
            for heading in ("runner", "devices", "status", "error"):
                table.add_column(heading, no_wrap=True)
            table.add_column("")
            tables[check["workload"]] = table
        remarks = [check["reason"] or ("baseline" if check["baseline"] else ""), *check["settings"]]
        tables[check["workload"]].add_row(
            check["runner"],
            str(check["devices"]),
            check["status"],
            "" if check["error"] is None else f"{check['error']:.0e}",
            ", ".join(filter(None, remarks)),
        )
    console.print(*tables.values())
    for note in findings["notes"]:
        console.print(f"\n{note}")
