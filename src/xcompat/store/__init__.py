"""The files that xcompat keeps: reports, plans, learned and tuned routes, and the settings file."""
