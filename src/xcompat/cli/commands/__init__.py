"""One module for each command that cli/app.py lists. Each imports its logic only when it runs."""
