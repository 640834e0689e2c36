"""scalemark diagnose --workload examples/my_model.py:workload"""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def workload() -> tuple[nn.Module, TensorDataset]:
    """Return (model, dataset), or (model, dataset, loss_fn) for a loss other than cross-entropy."""
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 3),
    )
    # Noise, with the channel that the label names a little brighter.
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (2000,), generator=generator)
    images = torch.randn(2000, 3, 32, 32, generator=generator)
    images[torch.arange(2000), labels] += 0.5
    return model, TensorDataset(images, labels)
