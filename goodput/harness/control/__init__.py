"""How agents find their leader, and exchange messages with it.

Silence is counted in the listener's own beats, and the ledger's time passes from leader to leader, so no two clocks are
compared. A job of one node has a lease too. From another machine, `goodput status`, `drain`, `report` and a second
launch watch it for up to 15 s before they take the run for dead.
"""
