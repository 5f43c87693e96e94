"""A request on the host, from the checks of its input to the delivery of its output."""
