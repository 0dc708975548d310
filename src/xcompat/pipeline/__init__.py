"""`configure()` and `probe()`, which join detection, probing, policy and routing."""
