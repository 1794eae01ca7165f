"""Cross-entropy, top-k and sampling."""
