"""From an image, wherever it lies, to upright 8-bit pixels: the one reader, and the store."""
