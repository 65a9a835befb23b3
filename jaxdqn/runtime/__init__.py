"""Devices, hosts, memory, random streams and other process-level services."""
