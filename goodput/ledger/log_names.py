"""Where the output of workers and agents is kept, relative to the run directory."""

import re

ATTEMPTS_KEPT = 100


def attempt_logs(attempt: int) -> str:
    return f"logs/attempt-{attempt}"


def rank_log(attempt: int, rank: int) -> str:
    return f"{attempt_logs(attempt)}/rank-{rank}.log"


def on_checkpoint_log(step: int, node: str) -> str:
    return agent_log(node).replace("agent-", f"on-checkpoint/step-{step}-", 1)


def agent_log(node: str) -> str:
    return f"logs/agent-{re.sub(r'[^A-Za-z0-9_.-]', '_', node)[:200]}.log"
