"""Inside MLX code: the same calls as MLX, `patch()` and the layers."""
