"""How a small model of whole images learns from a large one."""
