"""Label tables: their files, what their columns mean, and what their cells hold."""
