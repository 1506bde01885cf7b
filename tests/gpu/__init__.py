"""The Metal kernels, their launch plans, and the checks that stand in for a Mac."""
