from types import SimpleNamespace

import pynvml
import pytest

from scalemark.catalog.hardware import has_code_for
from scalemark.machine import gpus

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]
MXNET_WHEEL = ["sm_50", "sm_60", "sm_70", "sm_80", "sm_86"]


def refuse(code):
    def query(*_):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def three_cards(monkeypatch):
    """A stand-in for NVML: cards 0 and 1 share an NVLink, and card 2 is on another socket."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, answer in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": UUIDS.__getitem__,
        "DeviceGetName": lambda _: "A100",
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=40 * 2**30),
        "DeviceGetCudaComputeCapability": lambda _: (8, 0),
        "DeviceGetCpuAffinity": lambda card, _: [0, 0b11] if card == 2 else [0b101, 0],
        "DeviceGetP2PStatus": lambda a, b, _: 0 if {a, b} == {0, 1} else 5,
        "DeviceGetTopologyCommonAncestor": lambda *_: pynvml.NVML_TOPOLOGY_SYSTEM,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)


def test_cards_are_listed_with_their_cores_and_links(three_cards):
    found = gpus.inventory()
    assert found.gpus[0] == gpus.Gpu("GPU-aa11", "A100", 40960, (8, 0), (0, 2), index=0)
    assert found.gpus[2].near_cores == (64, 65)
    assert found.topology[0] == ["X", "NVLink", "SYS"]
    assert (found.driver, found.fault, found.hidden) == ("580.1", "", False)


@pytest.mark.parametrize(
    ("visible", "cards"),
    [("2,0", [2, 0]), ("GPU-bb, GPU-aa22", [2, 1]), ("0,7,1", [0]), ("1,GPU-aa,2", [1])],
)
def test_visible_devices_choose_and_order_the_cards(three_cards, monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in gpus.inventory().gpus] == [UUIDS[card] for card in cards]


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hiding_every_card_is_no_fault(three_cards, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.inventory() == gpus.Inventory(hidden=True)


def test_naming_a_card_that_is_not_there_is_a_fault(three_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES=7" in gpus.inventory().fault


def test_a_refused_optional_query_keeps_the_cards(three_cards, monkeypatch):
    for name in ("CpuAffinity", "P2PStatus", "TopologyCommonAncestor"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", refuse(pynvml.NVML_ERROR_NOT_SUPPORTED))
    found = gpus.inventory()
    assert [gpu.near_cores for gpu in found.gpus] == [(), (), ()]
    assert found.topology[0][1] == "unknown"


@pytest.mark.parametrize(
    ("vendor", "kind", "faulty"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_no_driver_is_a_fault_only_beside_a_card(monkeypatch, tmp_path, vendor, kind, faulty):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", refuse(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    device = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text(vendor + "\n")
    (device / "class").write_text(kind + "\n")
    assert ("Driver Not Loaded" in gpus.inventory(tmp_path).fault) == faulty


@pytest.mark.parametrize(
    ("architectures", "capability", "runs"),
    [
        (MXNET_WHEEL, (7, 5), True),
        (MXNET_WHEEL, (8, 9), True),
        (MXNET_WHEEL, (9, 0), False),
        (["sm_86"], (8, 0), False),
        (["compute_90"], (12, 0), True),
        (["compute_90"], (8, 6), False),
        (["compute_90a"], (10, 0), False),
        (["sm_100"], (10, 3), True),
        ([], (9, 0), True),
    ],
)
def test_a_build_runs_only_where_it_has_code(architectures, capability, runs):
    assert has_code_for(architectures, capability) == runs


@pytest.mark.gpu
def test_the_inventory_agrees_with_pytorch():
    cards = gpus.inventory().gpus
    if not cards:
        pytest.skip("needs an NVIDIA GPU")
    import torch

    seen = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    expected = {str(card.uuid): (card.major, card.minor) for card in seen}
    assert {gpu.uuid[4:]: gpu.capability for gpu in cards} == expected
