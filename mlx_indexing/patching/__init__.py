"""`patch` and `unpatch`, which send MLX's own names through our ops."""
