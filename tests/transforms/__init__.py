"""Derivatives, vmap, compile and checkpoint."""
