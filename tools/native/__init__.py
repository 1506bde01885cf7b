"""The CPU kernels in a process of their own, built for arm64 or with ThreadSanitizer."""
