"""Turns token ids into replies.

This folder is copied into SageMaker's container, with the few modules of `models` that it imports. So they
import only each other, torch, transformers and peft, and must run on torch 2.6 and transformers 5.5.
"""
