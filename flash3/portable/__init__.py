"""The portable path: tiled attention in plain PyTorch, for any device and floating-point type."""
