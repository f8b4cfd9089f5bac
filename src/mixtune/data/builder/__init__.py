"""Tokenize a source into the cache, in parallel."""
