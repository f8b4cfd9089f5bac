"""From a conversation to text, through a model's chat template."""
