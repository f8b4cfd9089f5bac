"""The job, scoring and the targets."""
