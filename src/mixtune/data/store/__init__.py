"""The token cache, and the rows that are packed from it."""
