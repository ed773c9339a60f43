"""Host code that schedules fits: threads, devices, shards, several starts and simulation."""
