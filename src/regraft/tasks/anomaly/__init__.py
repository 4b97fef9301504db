"""Anomaly detection: an image is normal, or has a defect of any kind, seen before or not."""
