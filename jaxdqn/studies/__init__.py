"""Studies of arms, games and seeds: their specification, execution and reports."""
