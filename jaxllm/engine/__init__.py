"""Private. Schedules requests, runs steps on the device, and turns tokens into outputs."""
