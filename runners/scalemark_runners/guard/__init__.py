"""Keep a user's code from changing their files. Standard library only."""
