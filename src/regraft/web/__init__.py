"""What regraft shows in a browser."""
