"""After tracing: rewrite a graph so that its dynamic floats, which may change, are tensors."""
