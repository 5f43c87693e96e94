"""The processes that run one engine together, one on each host."""
