"""Estimate memory per device, and from it choose the backend and the size of a micro-batch."""
