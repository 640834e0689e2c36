"""The MXNet Gluon side. File for file, it mirrors `pytorch`."""
