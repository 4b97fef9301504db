"""A folder for each kind of answer, and what the pipeline asks of them. `registry.py` lists the folders."""
