"""A seeded search for valid calls that some backend gets wrong. For developers; the quirks come from it."""
