"""Run the benchmarks named on the command line, or all of them, one process each."""

import subprocess
import sys

ALL = ["recovery", "overhead", "hangs", "commands", "checkpoints", "failover", "scale", "analysis"]
ALL += ["kernels", "traces", "reports"]

for name in sys.argv[1:] or ALL:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
