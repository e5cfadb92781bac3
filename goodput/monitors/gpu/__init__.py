"""Read the GPUs' health from NVML, and decide which faults are fatal.

A call that blocks is reported, and is no fault by itself. Nor is Xid 94, which a dying peer can cause too, unless the
count of uncorrectable errors rises with it.
"""
