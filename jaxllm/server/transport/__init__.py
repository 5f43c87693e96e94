"""HTTP whatever the protocol: bodies, replies and connections, and what bounds their cost."""
