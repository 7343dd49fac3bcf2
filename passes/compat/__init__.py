"""The pass's only door to torch's internals. `private` lists the names, and the rest use them."""
