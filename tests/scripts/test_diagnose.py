"""`diagnose --script`, on real ranks. Delays are sleeps, which dwarf any noise."""

import json
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BRIEF = ["--devices", 2, "--repeats", 4, "--steps", 3, "--warmup", 1]


@pytest.fixture
def diagnose(scripts):
    shutil.copy(Path(__file__).with_name("slow_train.py"), scripts.folder)

    def run(words, *options, status=0):
        return scripts("diagnose", f"python slow_train.py {words}", *BRIEF, *options, status=status)

    return run


def test_a_slow_loader_is_named_and_validation_is_not_charged_to_it(diagnose):
    found = diagnose("slow-data slow-validation")
    assert found["verdict"] == "input"
    assert 80 < found["losses_ms"]["input"] < 200
    assert "num_workers=" in found["advice"]
    assert (found["cell"]["per_device_batch"], found["cell"]["global_batch"]) == (4, 8)
    assert (found["optimizer"], found["gradient_bytes"]) == ("AdamW", 4 * (6 * 2 + 2))


@pytest.mark.thorough
def test_a_slow_rank_is_a_straggler_though_the_script_has_collectives_of_its_own(diagnose, scripts):
    found = diagnose("slow-rank reduces-loss sets-sync workers", "--trace", "--out", "out")
    assert found["verdict"] == "straggler"
    assert found["advice"].startswith("Rank 1 takes")
    assert found["other_collectives"]
    assert json.loads((scripts.folder / "out" / "trace-rank1.json").read_text())["traceEvents"]
    # The script itself fails if an epoch has another length than its loader.
    assert found["notices"] == []


@pytest.mark.thorough
def test_one_device_gets_all_the_samples_under_strong_scaling(diagnose):
    found = diagnose("fixed-cost {per_device_batch}", "--global-batch", 8)
    assert found["verdict"] == "small-batch"
    assert "a global batch of 16 and a learning rate retuned for AdamW" in found["advice"]


@pytest.mark.thorough
def test_what_could_not_be_measured_is_said(diagnose):
    found = diagnose("no-loader ends {per_device_batch}", "--global-batch", 8, "--repeats", 50)
    assert found["cell"]["scaling"] == "weak"
    said = " ".join(found["notices"])
    assert all(words in said for words in ("no DataLoader", "could not be joined", "ended before"))
    assert "loaded" not in found["measurements"][0]


@pytest.mark.thorough
def test_a_short_script_gets_shorter_rounds_and_its_cross_check(scripts):
    shutil.copy(Path(__file__).with_name("slow_train.py"), scripts.folder)
    found = scripts("diagnose", "python slow_train.py ends", "--devices", 2, "--repeats", 50)
    assert "has only 220 updates" in scripts.last.stderr
    assert found["rounds"] >= 3 and "exchange" in found["cross_checks_ms"]
