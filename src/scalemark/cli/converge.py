"""`scalemark converge`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from scalemark.cli import options, output
from scalemark.commands.progress import say

if TYPE_CHECKING:
    from scalemark.commands.convergence import Plan

# The arms and the epochs decide these. A captured graph cannot change its learning rate.
FIXED = ("scaling", "repeats", "steps", "warmup", "cuda_graphs")


def _training(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Training", show_default=False)


@options.with_suite_options(without=FIXED)
def converge(
    flags: dict[str, Any],
    suite: options.SuiteName = None,
    epochs: Annotated[int | None, _training("Passes over the data. The default is 4.")] = None,
    seeds: Annotated[int | None, _training("How many, for each arm. The default is 3.")] = None,
    lr: Annotated[float | None, _training("The single arm's rate. The default is 0.01.")] = None,
    target: Annotated[
        float | None, _training("An accuracy, such as 0.9. Otherwise 90% of the single arm's.")
    ] = None,
    arm: Annotated[
        list[str] | None, _training("single, naive, scaled or split. Repeatable.")
    ] = None,
    out: options.Out = None,
    strict: options.Strict = False,
    resume: options.Resume = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    mxnet_python: options.MxnetPython = None,
) -> None:
    """Show what more devices do to accuracy. Either batch option is the single arm's batch."""
    from scalemark.commands import convergence
    from scalemark.commands.request import Request

    request = Request(suite, flags, out, strict, resume, mxnet_python)
    given = {"epochs": epochs, "seeds": seeds, "lr": lr, "target": target, "arms": arm or None}
    plan = convergence.make_plan(request, {k: v for k, v in given.items() if v is not None})
    if dry_run:
        _show_plan(plan, json)
        return
    done = convergence.converge(request, plan)

    from scalemark.report.convergence import show, write_outputs

    findings = write_outputs(done.folder, done.study)
    if json:
        output.print_json({"folder": str(done.folder), **findings})
    else:
        show(done.study, output.stdout())
    say(f"Curves: {done.folder / 'convergence.png'} and {done.folder / 'convergence.csv'}")
    if done.interrupted:
        say(f"Interrupted. To go on, repeat the command with --resume --out {done.folder}")
        raise typer.Exit(output.INTERRUPTED)
    output.finish(done.complaints)


def _show_plan(plan: Plan, json: bool) -> None:
    from scalemark.commands.convergence import notices, plan_only

    arms = plan_only(plan)
    device_type, launches = plan.resolved.settings.device_type, len(plan.order(arms))
    if json:
        cells = [
            asdict(arm.cell)
            | {"arm": arm.name, "lr": arm.lr}
            | {"status": arm.row.status or "planned", "reason": arm.row.reason}
            for arm in arms
        ]
        facts = {"device_type": device_type, "launches": launches, "notices": notices(arms)}
        output.print_json({**facts, "training": asdict(plan.training), "cells": cells})
        return
    table = Table("workload", "runner", "arm", "batch", "LR", "plan", box=None)
    for arm in arms:
        cell = arm.cell
        batch = f"{cell.devices} x {cell.per_device_batch or '-'}"
        verdict = ", ".join([arm.row.reason or "train", *cell.knobs])
        table.add_row(cell.workload, cell.runner, arm.name, batch, f"{arm.lr:g}", verdict)
    devices = "CPU cores, not GPUs" if device_type == "cpu" else "GPUs"
    total = f"{launches} trainings of {plan.training.epochs} epochs would run, on {devices}."
    output.stdout().print(table, *notices(arms), total, sep="\n")
