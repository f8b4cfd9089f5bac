"""Compare runs, as a table, a page and CSV files."""
