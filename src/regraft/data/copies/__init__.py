"""Finding the images that are copies of one photo, so that they are held out together."""
