"""Check a data set, and lay it out once for every launch of a run."""
