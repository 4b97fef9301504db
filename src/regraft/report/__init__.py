"""Plain results in, figures and a page out."""
