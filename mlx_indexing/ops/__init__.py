"""The public ops, by family. Each checks its arguments and calls a few primitives."""
