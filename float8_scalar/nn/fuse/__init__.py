"""Fusion, found from the data flow of the model's own forward as it runs or is traced."""
