"""Training state in memory and on storage, in one format.

A worker copies its share of the state into safetensors files in shared memory (`snapshotter`). The agent
copies those same files to storage and commits them (`storage`). `restore` reads either tier, at any world
size. The modules that the agent and the commands use do not import torch. docs/checkpoints.md has the format.
"""
