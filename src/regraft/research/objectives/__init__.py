"""Objectives: each turns a batch into a loss, and names the views that it needs."""
