"""Kernels for GPUs. Triton is imported on first use, and never on the CPU."""
