"""Feature extraction and the ways of judging features."""
