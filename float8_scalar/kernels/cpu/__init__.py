"""Kernels for the CPU, on the optional C extension."""
