"""Parts of csrc that need no MLX, built on their own."""
