"""Batch inference: a ledger of ids, and targets that turn its prompts into outputs."""
