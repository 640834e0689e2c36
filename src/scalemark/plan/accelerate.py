"""Have `accelerate launch` start as many ranks as its --num_processes says."""

from __future__ import annotations

from pathlib import Path

MULTI_GPU = {"--multi_gpu", "--multi-gpu"}
# Each of these starts several ranks by itself, and cannot be given with --multi_gpu.
OTHER_STRATEGIES = {"use_deepspeed", "use_fsdp", "use_megatron_lm", "tpu"}


def fitted(words: list[str], devices: int, device_type: str) -> list[str]:
    """It refuses --multi_gpu for one process. Without that option, it starts only one on CPU."""
    start = _options_start(words)
    if start is None:
        return words
    end = _options_end(words, start)
    options = words[start:end]
    names = {word.lstrip("-").replace("-", "_") for word in options if word.startswith("--")}
    if devices == 1:
        options = [word for word in options if word not in MULTI_GPU]
    elif device_type == "cpu" and not names & OTHER_STRATEGIES:
        options = ["--multi_gpu", *(word for word in options if word not in {*MULTI_GPU, "--cpu"})]
    return [*words[:start], *options, *words[end:]]


def _options_start(words: list[str]) -> int | None:
    for place, word in enumerate(words):
        if word.endswith(".py"):
            break
        if Path(word).name in ("accelerate-launch", "accelerate.commands.launch"):
            return place + 1
        if Path(word).name == "accelerate" and words[place + 1 : place + 2] == ["launch"]:
            return place + 2
    return None


def _options_end(words: list[str], start: int) -> int:
    """At the user's file or module. What follows is for that."""
    for place in range(start, len(words)):
        is_module = words[place - 1] in ("-m", "--module") and not words[place].startswith("-")
        if is_module or words[place].endswith(".py"):
            return place
    return len(words)
