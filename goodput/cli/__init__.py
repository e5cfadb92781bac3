"""The `goodput` command. It parses and prints; the work is done in the other parts."""
