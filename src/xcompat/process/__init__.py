"""Child processes for vendor code, which may abort, hang or flood its output. Nothing here imports torch."""
