"""Finished models and encoders, and their folders."""
