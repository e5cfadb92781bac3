"""Each interface that users call, on an input of the usual size and on one ten times that, beside its limit or a peer.

Target: time and memory grow no faster than the input.
"""
