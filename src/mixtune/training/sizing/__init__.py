"""Estimate memory per device, and from it choose the backend and the size of a micro-batch."""

from mixtune.training.sizing.shape import GB, Shape

__all__ = ["GB", "Shape"]
