"""Turn training logs and CSV files into a run."""
