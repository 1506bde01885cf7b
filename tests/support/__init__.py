"""What tests of several subjects share: backends, arrays, subprocesses and peers."""
