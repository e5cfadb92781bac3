"""The agent: the process on each node, which runs its workers and keeps their snapshots."""
