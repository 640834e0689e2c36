"""Check the machine: gather facts, then judge them by pure functions."""
