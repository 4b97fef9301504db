"""Encoders: timm's networks as named stages, and their weights from a hub, a checkpoint or a folder."""
