"""The app's own calls as evidence."""
