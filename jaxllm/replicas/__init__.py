"""Several engines behind one handle: routing, changes that cover all of them, and restarts."""
