"""A plain DDP script for Python 3.9 and PyTorch 2.1. `summed` makes its gradient too large."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# The store's port must be open on loopback only. 0A is a socket that listens.
port = f":{int(os.environ['MASTER_PORT']):04X}"
for table in Path("/proc/net").glob("tcp*"):
    for _, address, _, state, *_ in map(str.split, table.read_text().splitlines()[1:]):
        assert not (state == "0A" and address.endswith(port)) or address == f"0100007F{port}"

torch.manual_seed(0)
features = torch.randn(800, 12)
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler, num_workers=1, persistent_workers=True)
validation = DataLoader(data, 100, sampler=range(rank, len(data), ranks))
bare = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))
model = nn.parallel.DistributedDataParallel(bare)
optimizer = torch.optim.SGD(model.parameters(), 0.01 * ranks)

for epoch in range(1000):
    sampler.set_epoch(epoch)
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        (loss * ranks if "summed" in sys.argv else loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for inputs, _ in validation:
            bare(inputs)
