"""`xcompat tune`: measure the verified routes at real sizes, and store the winners."""
