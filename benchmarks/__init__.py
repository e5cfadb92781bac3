"""Speed and memory targets, each as a ratio to a peer in the same run. `make bench` runs them all."""

import os

ONLINE = dict(os.environ)
"""For pip, which does need the name server."""

# c10d asks the name server about each of its sockets, and one lost answer would add 5 s to any launcher's figure.
os.environ["RES_OPTIONS"] = "attempts:0"
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # and it prints a C++ stack for each one that drops
