"""Everything that is on disk: paths, locks, the format schema and checkpoints."""
