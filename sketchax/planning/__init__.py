"""The memory, traffic and estimated time of compiled programs, also for devices that this machine lacks."""
