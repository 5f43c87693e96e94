"""One file for each family's processor."""
