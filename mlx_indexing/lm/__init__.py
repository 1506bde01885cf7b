"""What plugs into mlx-lm. `adapter.py` lists the parts, and is alone in importing it."""
