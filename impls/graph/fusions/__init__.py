"""The built-in fusions. `impls/lists.yaml` gives their order."""
