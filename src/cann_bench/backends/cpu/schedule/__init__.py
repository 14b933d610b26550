"""Partitions a call into tasks and distributes them among threads. No result depends on the partition."""
