"""The device, its precision and the processes of a run."""
