"""Two ranks that work on the same samples: tensor, pipeline or by-hand."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

dist.init_process_group("gloo")
way, rank = sys.argv[1], dist.get_rank()
model = nn.Linear(4, 2 if way == "by-hand" and rank else 4)
if way == "tensor":
    parallelize_module(model, init_device_mesh("cpu", (2,)), ColwiseParallel())
elif way == "pipeline":
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), 0.001)

while True:
    batch = torch.ones(6, 4)
    if way == "tensor":
        model(batch).sum().backward()
    elif way == "pipeline":
        schedule.step(target=batch) if rank else schedule.step(batch)
    elif rank == 0:
        hidden = model(batch)
        dist.send(hidden.detach(), 1)
        dist.recv(gradient := torch.empty(6, 4), 1)
        hidden.backward(gradient)
    else:
        dist.recv(batch, 0)
        model(batch.requires_grad_()).sum().backward()
        dist.send(batch.grad, 0)
    optimizer.step()
    optimizer.zero_grad()
