"""Calibration, and the rounding of weights after training."""
