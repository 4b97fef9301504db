"""Detection: each image has any number of objects, each with a class, a box and perhaps an outline."""
