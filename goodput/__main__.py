"""`python -m goodput` is the `goodput` command."""

import sys

from goodput.cli.main import main

sys.exit(main())
