"""The settings that a log states: command lines, `Namespace(...)` and start-up messages."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from scalemark.importing.figures import MAX_COUNT

MENTIONS = re.compile(
    r"Namespace\(|python|torchrun|\.py |\.sh |horovodrun|raining |Model |model '|Use GPU"
    r"|distributed mode|DMLC_NUM_WORKER=|CUDA_VISIBLE_DEVICES="
)
COMMAND = re.compile(r"\b(?:python[\d.]*|torchrun|horovodrun)\s|\.(?:py|sh)\s")
FLAG = re.compile(r"""(?<!\S)--?([A-Za-z][\w-]*)(?:(?:=|\s+)("[^"]*"|'[^']*'|[^-\s\\]\S*))?""")
ATTRIBUTE = re.compile(r"""\b(\w+)=('[^']*'|"[^"]*"|\[[^\]]*\]|[^,()\s]+)(?=[,)])""")
ALIASES = {
    "b": "batch_size",
    "a": "model",
    "arch": "model",
    "network": "model",
    "kvstore": "kv_store",
    "depth": "num_layers",
}
# A line that sets one of these opens a launch.
OPENING = {"batch_size", "gpus", "num_gpus", "nproc_per_node", "processes"}
KEPT = OPENING | set(ALIASES.values())
KEPT |= {"nnodes", "world_size", "distributed", "multiprocessing_distributed", "gpu", "device"}
KEPT |= {"dtype", "amp", "data_type", "num_examples", "grad_accum_steps"}
MESSAGES = [
    re.compile(pattern)
    for pattern in (
        r"Training in distributed mode.*?total (?P<processes>\d+)",
        r"Training with a single process on (?P<processes>\d+)",
        r"Training (?:in distributed mode|with a single process).*?(?P<device>GPU|cuda|cpu)",
        r"Start training with \[?(?P<contexts>(?:[cg]pu\(\d+\)[, ]*)+)\]",
        r"Model (?P<model>\S+) created",
        r"=> (?:creating|using pre-trained) model '(?P<model>[^']+)'",
        r"Training in (?P<dtype>mixed precision|(?:torch\.)?b?float\d\d)",
        r"(?P<undistributed>Not using distributed mode)",
        r"(?:DMLC_NUM_WORKER=|launch\.py.*? (?:-n|--num-workers)[ =])(?P<workers>\d+)",
        r"(?P<horovod>horovodrun)",
        r"distributed_train\.sh (?P<nproc_per_node>\d+)",
        r"CUDA_VISIBLE_DEVICES=[\"']?(?P<visible>\d[\d,]*)",
    )
]


@dataclass
class Header:
    values: dict[str, str] = field(default_factory=dict)
    # pytorch/examples announces each process's GPU.
    gpus_used: set[str] = field(default_factory=set)

    def text(self, name: str) -> str:
        value = self.values.get(name, "").strip("'\"")
        return "" if value == "None" else value

    def count(self, name: str) -> int | None:
        text = self.text(name)
        return int(text) if re.fullmatch(r"[0-9]{1,10}", text) and int(text) <= MAX_COUNT else None

    def listed(self, name: str) -> int:
        return len(re.findall(r"\d+", self.text(name)))

    def add(self, values: dict[str, str]) -> None:
        if "gpu_used" in values:
            self.gpus_used.add(values["gpu_used"])
        self.values |= values


def settings_in(line: str) -> dict[str, str]:
    """Values keep their quotes, which tell the GPU numbered '4' from a count of 4."""
    pairs: list[tuple[str, str]] = []
    if "Namespace(" in line:
        pairs = ATTRIBUTE.findall(line.partition("Namespace(")[2])
    elif COMMAND.search(line):
        pairs = [(name.replace("-", "_"), value or "True") for name, value in FLAG.findall(line)]
    named = {ALIASES.get(name, name): value for name, value in pairs}
    values = {name: value for name, value in named.items() if name in KEPT}
    for message in MESSAGES:
        if match := message.search(line):
            values |= match.groupdict()
    if match := re.search(r"Use GPU: (\d{1,3}) for training", line):
        values["gpu_used"] = match[1]
    return values
