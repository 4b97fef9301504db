"""One function for each command. None of them names a task: what differs between tasks comes from the registry."""
