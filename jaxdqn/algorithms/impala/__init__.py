"""IMPALA: its actors and its learner."""
