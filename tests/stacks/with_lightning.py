"""Lightning with its default logger and checkpoints. An argument sets its `devices`."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(12, 3)

    def training_step(self, batch):
        features, labels = batch
        loss = torch.nn.functional.cross_entropy(self.layer(features), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


torch.manual_seed(0)
features = torch.randn(48, 12)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), 4, shuffle=True)
options = {"devices": int(sys.argv[1])} if sys.argv[1:] else {}
lightning.Trainer(max_epochs=10_000, **options).fit(Classifier(), loader)
