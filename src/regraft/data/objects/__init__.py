"""Annotated objects: boxes and outlines, in the formats that labelling tools write."""
