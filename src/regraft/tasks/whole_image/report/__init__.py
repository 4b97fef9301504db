"""The report of `fit` for classes, tags and numbers."""
