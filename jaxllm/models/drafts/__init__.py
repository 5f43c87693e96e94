"""The proposers of speculative decoding: one file for each method."""
