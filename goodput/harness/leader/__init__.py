"""The leader: the one agent that decides for the job and keeps its ledger."""
