"""What each command does, apart from its command line."""
