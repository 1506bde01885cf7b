"""What plugs into mlx-lm's generation loop. Nothing here imports mlx-lm."""
