"""Sending, receiving and waiting in shared memory: arenas, their leases, and a process's ports."""
