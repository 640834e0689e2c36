"""A plain loop under Accelerate."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()
torch.manual_seed(0)
features = torch.randn(512, 12)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), 4, shuffle=True)
model = torch.nn.Linear(12, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
while True:
    for inputs, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
