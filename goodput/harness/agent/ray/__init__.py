"""A node's part in a Ray job.

The raylet starts only stubs, which ask the agent for their workers. So every actor is a process of the agent's own:
it can be a fork, it has a control folder, its exit code is known, and it ends with the job.

daemons     the node's raylet, and on the head the cluster's GCS
launcher    the stubs, and the fork server for their workers
process     one process of the job
workers     the attempts: what is reported, and who is kept when a trainer fails

Ray's own start-up hook would not do, since a job has only one and some frameworks take it. An attempt is one run of the
driver or, in place, of its trainers. Ray starts new trainers under the old handles, and their agent holds them back
until the leader has begun the next attempt.
"""
