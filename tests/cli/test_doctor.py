import json
import os

import pytest

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def without_gpu_or_mxnet(folder):
    cache = str(folder / "cache")
    return {"SCALEMARK_CACHE": cache, "SCALEMARK_MXNET_PYTHON": "", "CUDA_VISIBLE_DEVICES": ""}


@needs_two_cores
def test_a_working_machine_passes_and_its_bandwidth_is_measured(scalemark, mxnet, tmp_path):
    flags = ("--bandwidth", "--device-type", "cpu", "--timeout", 120, "--out", "kept")
    shown = scalemark("doctor", *flags).stdout
    report = json.loads((tmp_path / "kept/doctor.json").read_text())
    unable = {runner["runner"] for runner in report["runners"] if not runner["can_run"]}
    assert unable == {"torch-dp", "mxnet-nccl"}
    assert "gave the right sum" in shown and "float32 on CPU cores" in shown
    smallest, *_, largest = report["bandwidth"]
    assert (smallest["bytes"], largest["bytes"]) == (256, 64 * 2**20)
    assert largest["bus_gb_per_sec"] > smallest["bus_gb_per_sec"] > 0


@needs_two_cores
def test_a_hang_is_reported_on_a_machine_with_no_gpu_or_mxnet(scalemark, tmp_path):
    line = '    reach("in the all-reduce")\n'
    scalemark.plant("tasks/collective.py", line, f"    time.sleep(600 * (job.rank == 1))\n{line}")
    done = scalemark(
        "doctor", "--json", "--timeout", 18, status=1, **without_gpu_or_mxnet(tmp_path)
    )
    found = {finding["topic"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert [topic for topic in found if found[topic]["level"] == "error"] == ["collective"]
    assert "hung" in found["collective"]["message"]
    assert "rank 1 joining the group" in found["collective"]["message"]
    assert "--device-type cpu" in found["gpus"]["remedy"]
    assert "scalemark setup-mxnet" in found["MXNet"]["remedy"]
    assert not list(tmp_path.glob("cache/mxnet*"))


def test_warnings_fail_only_under_strict(scalemark, tmp_path):
    variables = without_gpu_or_mxnet(tmp_path)
    assert "still importing" in scalemark("doctor", "--timeout", 0.1, **variables).stdout
    strict = scalemark("doctor", "--timeout", 0.1, "--strict", status=1, **variables)
    assert "warning" in strict.stderr


@pytest.mark.parametrize(
    ("flag", "value"), [("--timeout", "nan"), ("--device-type", "tpu"), ("--mxnet-python", "gone")]
)
def test_bad_options_are_refused(scalemark, flag, value):
    assert scalemark("doctor", flag, value, status=2).stderr.startswith("scalemark: ")
