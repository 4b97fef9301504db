"""From what people bring to pixels: sources, the image reader, splits and the store."""
