"""A node's worker processes.

local       all that lasts from one attempt to the next: the fork servers, the GPUs and the pool
pool        the processes: it parks and ends them
launchers   start and end a process, or take in one that registers
group       one attempt's use of the processes
standbys    those that set up ahead of an attempt; `standby_room` says whether there is memory for them
handle      one worker

A group borrows its processes from the pool, and treats a survivor and a standby alike.

After a failure the other workers get SIGKILL, since they are stuck in a collective and their state is already in
memory. They first get up to 2 s to finish a snapshot that the failed rank has. Their output passes through the agent,
by a terminal if it was bound for one, because causes such as NCCL's are printed on stderr and nowhere else.

What a worker printed is taken for the cause of its death only if it came after its last step and in its last 30 s, is
no warning, and had not been printed before. It is never taken for the cause of a SIGKILL.
"""
