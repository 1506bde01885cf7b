"""The commands, benchmark, manual, examples and layout of the repository."""
