"""The kinds that work on rows of scores over a vocabulary, or over classes."""
