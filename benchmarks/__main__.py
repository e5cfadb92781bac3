"""Run the benchmarks named on the command line, or all of them, one process each."""

import subprocess
import sys

from benchmarks import ONLINE

ALL = (
    *("interfaces", "peers", "failover", "recovery", "real_stack", "pretraining", "verl"),
    *("in_place", "standby", "update", "overhead", "checks", "links", "hangs", "checkpoints"),
    *("scale", "metadata", "peer_copy", "bucket", "rl", "mfu", "kernels", "traces", "analysis", "reports"),
)

for name in sys.argv[1:] or ALL:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True, env=ONLINE)
