"""What the tests and the docs are made with. None of it ships, and none of it imports a test."""
