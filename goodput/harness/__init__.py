"""The launcher.

    protocol/    the messages between the three below; data only
    worker/      runs inside the training process
    agent/       one on each node: starts and watches its workers, reports, and carries out commands
    leader/      one for the job, inside one of the agents: decides, and writes the ledger
    control/     the election, and the connections between agents
    process/     the supervisor and the fork server

`leader/leader.py` is the place to start reading. docs/architecture.md has a glossary and the main flows.
"""
