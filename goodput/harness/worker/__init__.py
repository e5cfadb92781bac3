"""What runs inside a worker. `goodput/attachment.py` and `goodput/run.py` are its face to the script.

startup/       runs the script, and watches its imports, its optimizers and its loggers
agent_client   the connection to the agent
guest          starts an agent, and registers with it, if the script runs without the launcher
session        the attached state through its attempts: restores it, and makes each attempt's hooks
hooks/         what times, measures and checks the steps
snapshots      takes snapshots and stops at a step's boundary
in_place/      keeps the process through a fault

The worker and its agent share a `WorkerState` in the status page. Under warm and cold restarts, only a standby is ever
outside TRAINING.

    TRAINING   -> PARKED      a fault inside `run.recoverable()`
    REHEARSING -> LEAVING     a replacement has done its two throwaway steps
    REHEARSING -> PARKED      a standby has set up
    PARKED     -> LEAVING     the agent gives it the next attempt
    LEAVING    -> TRAINING    a standby joins a warm restart
    LEAVING    -> REJOINING   its loop asks for the next step
    REJOINING  -> TRAINING    it is connected and restored; if it cannot be, it ends and the restart is warm
    REJOINING  -> PARKED      another fault

Nothing here uses the trainer's process group between steps, with one exception: after a restore on 3 or more ranks, DDP
averages zeros once, to put its buckets in the stored order.
"""
