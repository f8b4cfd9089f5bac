"""Turns token ids into replies.

This folder is copied into SageMaker's container as it is. So it imports only itself, torch, transformers
and peft, and must run on torch 2.6 and transformers 5.5.
"""
