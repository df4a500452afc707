"""The front doors: HTTP routes and the command line."""
