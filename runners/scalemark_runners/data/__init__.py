"""Batches for both frameworks. Nothing here imports either."""
