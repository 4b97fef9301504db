"""Tasks hold all that depends on the kind of label. `task.py` is their interface, and `table.py` lists them."""
