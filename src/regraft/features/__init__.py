"""Images in, cached features out: the one path from pixels to what a head reads."""
