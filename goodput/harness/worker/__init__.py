"""What runs inside a worker. Only `attach` and what it imports may import torch before the script does."""
