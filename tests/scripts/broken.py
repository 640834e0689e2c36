"""A DDP loop that goes wrong with no error, in the ways that its command line names."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ways = set(sys.argv[1:])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_last = rank == ranks - 1
if "quits-at-once" in ways and is_last:
    sys.exit(0)

torch.manual_seed(0)
features = torch.randn(400, 12)
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data, ranks, rank)
loader = DataLoader(data, 4, sampler=sampler, num_workers=int("workers" in ways))
model = nn.Linear(12, 3)
if "own-group" in ways:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
elif "no-group" not in ways:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01 * ranks, fused="fused" in ways)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32, enabled="float16" in ways)

batches = 0
for epoch in range(10_000):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        batches += 1
        if batches == 8 and "quits" in ways and is_last:
            sys.exit(0)
        if batches == 8 and "raises" in ways and ranks > 1:
            raise ValueError("the labels are wrong")
        if batches == 20 and "short" in ways:
            sys.exit(0)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled="float16" in ways):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        if batches >= 4 and ("nan" in ways or ("last-nan" in ways and is_last)):
            loss = loss * float("nan")
        if (batches >= 4 and "infinite" in ways and is_last) or (batches == 4 and "once" in ways):
            # The gradients stay finite.
            loss = loss + float("inf")
        if "guarded" in ways and not torch.isfinite(loss):
            continue
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
