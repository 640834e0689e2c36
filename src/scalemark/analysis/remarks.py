"""What a table of the scaling results shows, in sentences."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A row of the scaling table, with None for whatever is missing.
Record = Mapping[str, Any]

EFFICIENT = 0.8
UNITS = {"cpu": "CPU core", "cuda": "GPU"}


def remarks_of(series: Mapping[str, Sequence[Record]]) -> list[str]:
    """`series` has each runner's rows. Runners of which the same is true share a remark."""
    runners: dict[str, list[str]] = defaultdict(list)
    for label, records in series.items():
        if any(record["status"] == "ok" for record in records):
            runners[" ".join(sentences_of(records))].append(label)
    return [f"{', '.join(labels)}: {remark}" for remark, labels in runners.items()]


def unit_of(record: Record) -> str:
    return UNITS.get(record["device_type"], "device")


def sentences_of(records: Sequence[Record]) -> Iterator[str]:
    rated = [record for record in records if record["efficiency"] is not None]
    base = next((record for record in rated if record["baseline"]), None)
    larger = [record for record in rated if base and record["devices"] > base["devices"]]
    if base is None or not larger:
        if any(record["oversubscribed"] and record["status"] == "ok" for record in records):
            yield "replicas shared devices, so these figures say nothing about scaling."
        else:
            yield "only one device count was measured, so there is no scaling to judge."
        return
    larger.sort(key=lambda record: (record["devices"], record["efficiency"]))
    yield _reach(larger)
    if base["devices"] != 1:
        yield f"Efficiency is relative to {_size(base)}."
    if base["scaling"] == "strong" and not _is_efficient(larger[-1]):
        yield from _shrunken_batch(base, larger[-1])


def _is_efficient(record: Record) -> bool:
    # Rounded as the tables are, so that a row that reads 80% counts.
    return bool(round(100 * record["efficiency"]) >= 100 * EFFICIENT)


def _size(record: Record) -> str:
    return f"{record['devices']} {unit_of(record)}s"


def _reach(larger: Sequence[Record]) -> str:
    efficient = [record for record in larger if _is_efficient(record)]
    if not efficient:
        return (
            f"no count above the baseline is {EFFICIENT:.0%} efficient; "
            f"{_size(larger[0])} reach {_efficiency(larger[0])}."
        )
    best = efficient[-1]
    dips = [r for r in larger if r["devices"] < best["devices"] and not _is_efficient(r)]
    dip = f", though {_size(dips[0])} reach only {dips[0]['efficiency']:.0%}" if dips else ""
    return (
        f"the largest count measured that is still {EFFICIENT:.0%} efficient is {_size(best)}, "
        f"at {_efficiency(best)}{dip}."
    )


def _efficiency(record: Record) -> str:
    low, high = record["efficiency_low"], record["efficiency_high"]
    unsure = low is not None and high is not None and low < EFFICIENT < high
    doubt = f" (uncertain: the interval is {low:.0%} to {high:.0%})" if unsure else ""
    return f"{record['efficiency']:.0%}{doubt}"


def _shrunken_batch(base: Record, last: Record) -> Iterator[str]:
    unit, growth = unit_of(last), last["devices"] / base["devices"]
    speedup = f"{last['speedup']:.1f}" if last["speedup"] >= 0.1 else f"{last['speedup']:.1g}"
    yield (
        f"Going from {base['devices']} to {_size(last)} gives about {speedup} times the speed "
        f"from {round(growth, 1):g} times the {unit}s."
    )
    before, after = base["per_device_batch"], last["per_device_batch"]
    if before and after and after < before:
        restored = before * last["devices"] * last["accumulate"]
        yield (
            f"The per-{unit.removeprefix('CPU ')} batch fell from {before} to {after}; "
            f"to restore it, try a global batch of {restored}, and check the accuracy."
        )
