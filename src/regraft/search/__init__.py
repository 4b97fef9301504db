"""Choosing and fitting a classifier's head."""
