"""The Metal emulator itself."""
