"""A Hugging Face Trainer that saves often, and keeps only its latest checkpoint."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (512, 8))]
arguments = TrainingArguments(
    "output", per_device_train_batch_size=4, num_train_epochs=1000, save_steps=3, save_total_limit=1
)
Trainer(LlamaForCausalLM(config), arguments, train_dataset=data).train()
