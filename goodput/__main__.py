"""`python -m goodput` is the `goodput` command."""

from goodput.cli.main import run

run()
