"""Memory, threads, streams and processes."""
