"""What may be wrong with a mixture's records. It reports them, and deletes nothing."""
