"""Indices out of bounds: what each mode does, and where the error is raised."""
