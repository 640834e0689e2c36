"""Ways for a loader's batches of 8 to reach a model. The one to take is on the command line."""

import itertools
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

way = sys.argv[1]
model = nn.Linear(5, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
loader = DataLoader(TensorDataset(torch.randn(40, 3, 5)), 8)
validation = DataLoader(TensorDataset(torch.randn(24, 3, 5)), 8)
INPUTS = {
    "half": lambda batch: batch[:4],
    "time-first": lambda batch: batch.transpose(0, 1),
    "tokens": lambda batch: batch.flatten(0, 1)[:19],
}


def loss_of(batch):
    return model(INPUTS.get(way, torch.clone)(batch)).square().mean()


if way == "compiled":
    loss_of = torch.compile(loss_of, backend="eager")

for _ in itertools.count():
    for (batch,) in loader:
        for _ in range(3 if way == "three-updates" else 1):
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
            if way == "two-steps":
                optimizer.step()
    if way == "compiled":
        for (batch,) in validation:
            with torch.no_grad():
                loss_of(batch)
            time.sleep(0.5)
