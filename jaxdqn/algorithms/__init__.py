"""The trainers, and the registry that selects one."""
