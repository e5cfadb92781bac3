"""Checksums and health probes, each as a Triton kernel and as plain PyTorch with the same result.

Triton is optional, so only the `triton_*` modules import it, and they are imported on first use.
"""
