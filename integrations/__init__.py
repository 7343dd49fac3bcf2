"""Bridges to other libraries. Each is imported on demand."""
