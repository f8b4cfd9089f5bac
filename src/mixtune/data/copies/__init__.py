"""Find copies and near-copies of examples, by their own content and not by their template.

`search` and `repeats` propose pairs from hashes of `letters`, and `judge` reads each pair word by word."""
