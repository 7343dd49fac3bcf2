"""Finding a model's layers, and converting, quantizing or reverting them."""
