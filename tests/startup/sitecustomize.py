"""Python runs this at its start, in each process that inherits the tests' PYTHONPATH."""

import gc

# At the default of 700, collections slow the import of torch and transformers.
gc.set_threshold(50_000)
