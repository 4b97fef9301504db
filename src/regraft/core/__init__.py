"""Settings, errors, files and progress. Nothing here imports torch."""
