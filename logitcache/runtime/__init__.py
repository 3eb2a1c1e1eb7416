"""Devices, ranks, worker processes and shared memory. Nothing here knows about images or models."""
