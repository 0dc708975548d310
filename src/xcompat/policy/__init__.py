"""Report, known quirks and the user's settings in; decisions with their reasons out. Nothing here imports torch."""
