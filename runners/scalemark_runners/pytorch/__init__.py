"""The PyTorch side. File for file, it mirrors `gluon`."""
