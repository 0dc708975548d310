"""`check`: compare the app's own calls with float64 as it makes them, and mend those that are wrong."""
