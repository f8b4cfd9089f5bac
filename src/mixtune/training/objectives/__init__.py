"""An objective is a model and its loss as one module, which a backend wraps."""
