"""From a suite and flags to a list of cells."""
