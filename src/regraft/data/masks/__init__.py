"""Masks that give each pixel a class: their values, the names of those, and where they lie."""
