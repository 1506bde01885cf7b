"""The Metal kernels, compiled as CUDA and run on an NVIDIA GPU."""
