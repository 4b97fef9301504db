"""Measuring how well an encoder transfers, with the papers' protocols and measures."""
