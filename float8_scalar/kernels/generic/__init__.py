"""Kernels for any device, built from torch's own ops and from other works."""
