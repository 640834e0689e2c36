"""What this machine has: cores, GPUs and frameworks."""
