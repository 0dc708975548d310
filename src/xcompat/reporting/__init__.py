"""A probe's result as something to share: a report, scripts that show its faults, and what has changed."""
