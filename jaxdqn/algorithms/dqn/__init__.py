"""DQN and pretraining, over one off-policy learner."""
