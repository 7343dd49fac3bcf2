"""Comparing kernels with the reference: before their first use on a GPU, and in `doctor`."""
