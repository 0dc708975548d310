"""The child's side of a probe. It runs vendor code and is expected to die."""
