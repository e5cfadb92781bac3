"""What runs inside the processes of `goodput run --ray`.

private       every private name of Ray that goodput uses
node          the helper that runs `ray start`, and keeps its daemons
stub          what the raylet starts in place of a worker
startup       the hook in the driver and in each worker
early_import  Ray itself, as a worker imports it before its runtime environment
cold_entry    a worker that needs another interpreter
calls         times an actor's calls
trainers      restarts a group of trainers behind the driver's handles
verl          the profile for verl
"""
