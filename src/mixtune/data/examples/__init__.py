"""From a record to an example: a text, a conversation or ready tokens."""
