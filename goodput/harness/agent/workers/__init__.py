"""A node's worker processes.

local       all that lasts from one attempt to the next: the fork servers, the GPUs and the pool
pool        the processes: it parks and ends them
launchers   start and end a process, or take in one that registers
group       one attempt's use of the processes
standbys    those that set up ahead of an attempt; `standby_room` says whether there is memory for them
handle      one worker
"""
