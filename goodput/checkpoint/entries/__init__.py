"""How each kind of attached value is taken apart into tensors and plain values, and put back."""
