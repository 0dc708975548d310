"""The cases, the supervisor that outlives the worker, and the cache. Nothing here imports torch."""
