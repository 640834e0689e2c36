"""A training log's throughput, device count and batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from scalemark.errors import UsageError
from scalemark.importing.figures import MAX_COUNT, UNKNOWN, Contents, Figure, Given, option_of
from scalemark.importing.formats import Layout
from scalemark.importing.header import Header
from scalemark.importing.scan import Part, Tally, parts_of
from scalemark.plan.cells import Cell
from scalemark.report.text import counted

CIFAR_TRAIN_SAMPLES = 50_000
PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "mixed precision": "amp"}


@dataclass
class Facts:
    """Settles each count between what the log says and what the user says."""

    path: Path
    given: Given
    remarks: dict[str, None] = field(default_factory=dict)

    def settle(self, name: str, logged: int | None) -> int | None:
        told = self.given.counts.get(name)
        if not told or not logged or told == logged:
            return told or logged
        if name in self.given.shared:
            self.say(f"The log's own {logged} was used, not {option_of(name)} {told}.")
            return logged
        self.say(f"{option_of(name)} {told} was used, not the log's own {logged}.")
        return told

    def say(self, remark: str) -> None:
        self.remarks[remark] = None

    def lack(self, what: str, remedy: str) -> UsageError:
        return UsageError(f"{self.path}: the log does not say {what}. Give {remedy}.")


def read_log(path: Path, lines: Iterable[str], given: Given) -> Contents:
    facts = Facts(path, given)
    # A restart with the same settings is not an independent repeat, so it joins the same figure.
    joined: dict[Cell, tuple[Figure, int]] = {}
    names: dict[str, None] = {}
    warmup = unusable = 0
    for part in parts_of(lines):
        tally = part.tally
        names[tally.form.name] = None
        warmup, unusable = warmup + tally.warmup, unusable + tally.unusable
        if tally.kept:
            figure = _figure(part, facts)
            earlier, count = joined.get(figure.cell, (figure, 0))
            time = count / (earlier.samples_per_sec or 1) + tally.kept / (
                figure.samples_per_sec or 1
            )
            count += tally.kept
            joined[figure.cell] = replace(figure, samples_per_sec=count / time), count
    if not names:
        raise UsageError(
            f"{path} has no throughput readings. Give a log of MXNet's Speedometer, GluonCV, timm, "
            "torchvision's references or pytorch/examples, or a CSV with the columns devices, "
            "samples_per_sec, and per_device_batch or global_batch."
        )
    dropped = counted(warmup, "warm-up reading")
    if unusable:
        dropped += f" and {counted(unusable, 'reading')} with no usable figure"
    if not joined:
        raise UsageError(f"{path} has only {dropped}. Give a log of a longer run.")
    kept = counted(sum(count for _, count in joined.values()), f"{' and '.join(names)} reading")
    notice = " ".join([f"{path.name}: {kept}; dropped {dropped}.", *facts.remarks])
    return Contents([figure for figure, _ in joined.values()], [notice])


def _figure(part: Part, facts: Facts) -> Figure:
    header, tally, given = part.header, part.tally, facts.given
    layout = tally.form.layout(header)
    workers = _workers(layout, header, facts)
    devices = facts.settle("devices", layout.devices and layout.devices * workers)
    if not devices:
        also = ""
        if not (layout.per_device_batch or layout.total_batch or tally.most_batch < MAX_COUNT):
            also = "" if _told_batch(given) else ", and --per-device-batch or --global-batch"
        raise facts.lack("how many devices it ran on", f"--devices{also}")
    batch = _global_batch(layout, tally, devices, workers, facts)
    if max(devices, batch) > MAX_COUNT or batch < devices:
        raise UsageError(
            f"{facts.path}: a global batch of {batch} on {devices} devices cannot be right. "
            "Give --devices, and --per-device-batch or --global-batch."
        )
    cifar = header.text("model").startswith("cifar")
    logged = header.count("num_examples") or (CIFAR_TRAIN_SAMPLES if cifar else None)
    samples = facts.settle("samples", logged)
    if tally.form.unit == "seconds an epoch" and not samples:
        raise facts.lack("how many samples an epoch has, and has only epoch times", "--samples")
    work = {
        "rate": workers,
        "rate a device": devices,
        "seconds a step": batch,
        "seconds an epoch": samples or 0,
    }[tally.form.unit]
    if tally.form.unit.startswith("rate") and work > 1:
        facts.say(f"Its rates are per rank, and were multiplied by {work}.")
    each, remainder = divmod(batch, devices * layout.accumulate)
    cell = Cell(
        workload=given.workload or _workload(header),
        runner=given.runner or layout.runner,
        scaling="",
        device_type=given.device_type or layout.device_type,
        devices=devices,
        per_device_batch=None if remainder else each,
        global_batch=batch,
        precision=given.precision or _precision(header),
        data=UNKNOWN,
        accumulate=layout.accumulate,
    )
    warnings = (tally.form.warning,) if tally.form.warning else ()
    return Figure(cell, work * tally.kept / tally.total, train_samples=samples, warnings=warnings)


def _workers(layout: Layout, header: Header, facts: Facts) -> int:
    """How many MXNet workers each ran at the logged rate."""
    if not layout.runner.startswith(("mxnet", "gluoncv")):
        return 1
    if not layout.distributed_store:
        # Among several files, --workers is meant for the distributed ones.
        local = "workers" in facts.given.shared and layout.devices
        return 1 if local else facts.given.counts.get("workers", 1)
    if workers := facts.settle("workers", header.count("workers")):
        return workers
    devices = facts.given.counts.get("devices")
    horovod = header.text("horovod") or "horovod" in layout.runner
    if devices and layout.devices and devices % layout.devices == 0 and not horovod:
        return devices // layout.devices
    raise facts.lack(
        "how many workers there were, and a distributed store's rates are per worker",
        "--workers, or --workers 1 with --devices if the rates already cover them all",
    )


def _told_batch(given: Given) -> bool:
    return bool(given.counts.keys() & {"per_device_batch", "global_batch"})


def _global_batch(layout: Layout, tally: Tally, devices: int, workers: int, facts: Facts) -> int:
    passes = devices * layout.accumulate
    if layout.per_device_batch:
        logged: int | None = layout.per_device_batch * passes
    else:
        logged = layout.total_batch * workers if layout.total_batch else tally.implied_batch(passes)
    counts = facts.given.counts
    if each := counts.get("per_device_batch"):
        if counts.get("global_batch", each * passes) != each * passes:
            raise UsageError(
                f"{facts.path}: --per-device-batch {each} on {devices} devices is not "
                f"--global-batch {counts['global_batch']}. Give only one of them."
            )
        return (facts.settle("per_device_batch", logged and logged // passes) or each) * passes
    if batch := facts.settle("global_batch", logged):
        return batch
    raise facts.lack("what the batch size was", "--per-device-batch or --global-batch")


def _workload(header: Header) -> str:
    model, depth = header.text("model"), header.count("num_layers")
    if depth and not any(character.isdigit() for character in model):
        model = f"{model or 'depth'}{depth}"
    return "-".join(filter(None, [model, header.text("data_type")])) or UNKNOWN


def _precision(header: Header) -> str:
    stated = PRECISIONS.get(header.text("dtype").removeprefix("torch."), "")
    amp = header.text("amp")
    return "amp" if amp == "True" else stated or ("fp32" if amp == "False" else "")
