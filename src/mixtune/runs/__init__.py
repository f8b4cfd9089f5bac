"""The run folder: the one true record of a run."""
