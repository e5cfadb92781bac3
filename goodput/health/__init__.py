"""What the hardware can do, how much of that a model asks of it, and whether a node is fit to train.

Unlike `monitors`, these modules may import torch and drive devices.
"""
