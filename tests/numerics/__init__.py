"""Rounding, overflow, NaN and ties."""
