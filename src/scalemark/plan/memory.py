"""Make the default batches fit the smallest card, before anything is launched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from scalemark.catalog.hardware import Machine
from scalemark.catalog.workloads import BuiltIn, workload_named
from scalemark.plan.suite import Settings, Suite

# The CUDA context, cuDNN's workspace, and the weights with their gradients and momentum.
FIXED_MB = 2000
# In float32, PyTorch keeps 82 MB of each sample for ResNet-50's backward pass, and 0.073 MB for
# each layer of a CIFAR network. The rest is for gradients in flight and the allocator's waste.
RESNET50_MB_PER_SAMPLE = 105
CIFAR_MB_PER_SAMPLE_AND_LAYER = 0.095
# It still divides among eight devices.
SMALLEST_BATCH = 8

KEY_OF_MODE = {"weak": "per_device_batch", "strong": "global_batch"}


def fitted(settings: Settings, suite: Suite, machine: Machine) -> Settings:
    """Halve each default batch until the baseline fits. One that was given stays as it is.

    Only a card's size counts, and not what is free now, so that every night makes the same choice.
    """
    if not machine.cards:
        return settings
    card_mb = min(card.memory_mb for card in machine.cards)
    for name in settings.workloads:
        workload = workload_named(name)
        for mode in settings.modes:
            key = KEY_OF_MODE[mode]
            if not isinstance(workload, BuiltIn) or suite.gives(key, name, settings.device_type):
                continue
            (usual,) = settings.batches(name, mode)
            passes = min(settings.knobs["accumulate"]) if mode == "strong" else 1
            batch = usual
            while batch > SMALLEST_BATCH and _needed_mb(workload, batch / passes) > card_mb:
                batch //= 2
            if batch != usual:
                settings = replace(settings, **{key: getattr(settings, key) | {name: batch}})
    return settings


def reductions(settings: Settings, suite: Suite) -> Iterator[str]:
    """A notice for each batch that `fitted` has changed."""
    asked = suite.resolve(settings.device_type)
    for name in settings.workloads:
        for mode in settings.modes:
            key = KEY_OF_MODE[mode]
            if name in getattr(settings, key) and name not in getattr(asked, key):
                (usual,), (batch,) = asked.batches(name, mode), settings.batches(name, mode)
                yield (
                    f"{mode.title()} scaling of {name} uses a batch of {batch}, because the usual "
                    f"{usual} may not fit on one card. --{key.replace('_', '-')} sets another."
                )


def _needed_mb(workload: BuiltIn, samples: float) -> float:
    if workload.family.name == "imagenet":
        return FIXED_MB + samples * RESNET50_MB_PER_SAMPLE
    return FIXED_MB + samples * workload.depth * CIFAR_MB_PER_SAMPLE_AND_LAYER
