"""Trains on what the probe takes for a GPU, and notes the update at which anything waits for it."""

import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WAITING = {
    torch.cuda: ["synchronize"],
    torch.cuda.Event: ["synchronize", "elapsed_time"],
    torch.Tensor: ["item", "tolist", "numpy", "cpu", "to", "__bool__", "__float__", "__int__"],
}
updates = 0


def noting(name, original):
    def noted(*args, **kwargs):
        # A loader reads its seed from a tensor on the host. The stand-in repeats each call.
        if not sys._getframe(1).f_code.co_filename.endswith(("dataloader.py", "tensors.py")):
            with open("waits", "a") as file:
                print(updates, name, file=file)
        return original(*args, **kwargs)

    return noted


class OnCard(nn.Parameter):
    """The stand-in's own tensors admit to being on the CPU."""

    device, is_cuda = torch.device("cuda", 0), True


torch.cuda.get_device_properties = lambda card: SimpleNamespace(uuid="card")
torch.cuda.max_memory_allocated = lambda card: 2**20
model = nn.Linear(12, 3)
model.weight, model.bias = OnCard(model.weight.data), OnCard(model.bias.data)
optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
features = torch.randn(18, 12)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), 6)
for owner, names in WAITING.items():
    for name in names:
        setattr(owner, name, noting(name, getattr(owner, name)))

while True:
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        updates += 1
        optimizer.step()
    with torch.no_grad():
        model(features)
