"""Many jobs under one parent run: sweeps and the mixture search."""
