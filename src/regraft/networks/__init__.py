"""Encoders as named stages, the projector and the heads."""
