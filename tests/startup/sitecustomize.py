"""Every interpreter that a test starts runs this first."""

import gc

# At the default of 700, a quarter of the time to import torch and transformers goes to collections.
gc.set_threshold(50_000)
