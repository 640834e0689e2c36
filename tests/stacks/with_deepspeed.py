"""ZeRO at the stage given, with two parameter groups, as the Hugging Face Trainer makes them."""

import sys

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

# Its shared-memory exchange on CPU would have to be compiled first.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
model = nn.Linear(6, 2)
groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]
data = TensorDataset(torch.randn(4000, 6), torch.randn(4000, 2))
for inputs, targets in DataLoader(data, 4, sampler=DistributedSampler(data)):
    engine.backward(nn.functional.mse_loss(engine(inputs), targets))
    engine.step()
