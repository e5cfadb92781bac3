"""The launcher, and the `Run` that a script holds.

    worker/   what runs inside the training process
    spawn/    starting and ending processes: the keeper and the fork server
    agent/    one for each node: it watches its workers, reports, and obeys
    leader/   one for the job, inside one of the agents: it decides, and keeps the ledger

Workers write to a shared page and a pipe. Agents turn that into reports (`messages`). The leader passes
failures through the recovery policy and answers with orders. docs/architecture.md has the reasons.
"""
