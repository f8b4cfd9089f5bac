"""Holds the documented command `python -m mixtune.inference.sagemaker.standin`."""
