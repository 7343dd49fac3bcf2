"""A file for each kind of call: its signature, its custom op, and its self-check's inputs."""
