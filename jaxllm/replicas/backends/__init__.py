"""Where replicas run: on threads, in child processes, or in Ray's actors."""
