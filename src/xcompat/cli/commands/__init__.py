"""One module for each command. Each has `register(app)` and imports its logic only when it runs."""
