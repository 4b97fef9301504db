"""Classes, tags and numbers: the tasks that give one answer for each whole image."""
