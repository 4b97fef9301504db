"""Segmentation: each pixel of an image has a class."""
