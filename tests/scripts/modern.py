"""A sound script in today's styles. Words on its command line choose them, or plant a fault."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ways = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()


class OwnIterLoader(DataLoader):
    """Like torchdata's StatefulDataLoader, it never calls DataLoader's `__iter__`."""

    def __iter__(self):
        if self._iterator is None:
            self._iterator = self._get_iterator()
        else:
            self._iterator._reset(self)
        return self._iterator


torch.manual_seed(0)
samples = 112 if "short-epochs" in ways else 800
features = torch.randn(samples, 12)
data = TensorDataset(features, torch.randint(3, (samples,)))
sampler = DistributedSampler(data)
kind = OwnIterLoader if "own-iter" in ways else DataLoader
workers = {"num_workers": 1, "persistent_workers": True} if "own-iter" in ways else {}
loader = kind(data, 8, sampler=sampler, **workers)
validation = DataLoader(data, 100, sampler=range(rank, samples, ranks))

# 515 weights, which two ranks cannot share evenly.
bare = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))
if "fsdp1" in ways:
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(bare, device_id=torch.device("cpu"), use_orig_params=True)
elif "fsdp2" in ways:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(bare, mesh=dist.init_device_mesh("cpu", (ranks,)))
else:
    model = nn.parallel.DistributedDataParallel(bare)
optimizer = torch.optim.SGD(model.parameters(), 0.01 * ranks, fused="fused" in ways or None)
# From DeepSpeed's initial scale, about 16 updates overflow.
scaler = torch.amp.GradScaler("cpu", 2.0**32, enabled="fp16" in ways)

for epoch in range(10_000):
    if "no-set-epoch" not in ways:
        sampler.set_epoch(epoch)
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled="fp16" in ways):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        scaler.scale(loss * ranks if "times-n" in ways else loss).backward()
        if "clip" in ways:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    if ways & {"fsdp1", "fsdp2"}:
        continue
    model.eval()
    if epoch == 0 and "slow-evaluation" in ways and rank == 1:
        time.sleep(100)
    if "deadlock" in ways and ranks > 1:
        dist.recv(torch.zeros(1), 1 - rank)
    with torch.no_grad():
        for inputs, _ in validation:
            bare(inputs)
