"""Protect an app that knows nothing of xcompat: `run` it, or `install` a hook into it."""
