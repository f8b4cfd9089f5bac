"""Weights -> schedule -> global batch."""
