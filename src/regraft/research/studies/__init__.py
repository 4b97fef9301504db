"""Experiments: their configs, and the runner that turns one into a table and a figure."""
