"""What regraft shows in a browser. `local_server` and the files in `static/` are what every page stands on."""
