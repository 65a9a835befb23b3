"""Suggests a flag for an unknown name."""

from collections.abc import Collection

from jaxdqn.errors import format_suggestion

# What CleanRL, Stable-Baselines3, Dopamine and dqn_zoo call the same settings.
_SYNONYMS = {
    "learning_rate": "lr step_size",
    "discount": "gamma discount_factor additional_discount",
    "game": "env env_id env_name environment environment_name game_name rom",
    "total_steps": "steps timesteps total_timesteps n_timesteps max_steps training_steps",
    "replay_capacity": "buffer_size replay_size memory_size replay_buffer_size",
    "trainer": "algo algorithm agent agent_name",
    "network": "model torso arch architecture",
    "workdir": "logdir log_dir base_dir run_dir output_dir save_dir",
    "num_envs": "envs n_envs",
    "n_step": "update_horizon",
    "update_every": "train_freq train_frequency update_period learn_period",
    "target_every": "target_update_interval target_update_period target_network_frequency",
    "learning_starts": "min_replay_history warmup_steps",
    "epsilon": "eps start_e end_e epsilon_train exploration_fraction",
    "entropy_weight": "ent_coef entropy_cost",
    "value_weight": "vf_coef baseline_cost",
    "eval_episodes": "episodes n_eval_episodes num_episodes",
    "eval_every": "eval_freq",
    "log_every": "log_interval",
    "sticky_actions": "sticky repeat_action_probability",
    "life_signal": "episodic_life terminal_on_life_loss",
    "backend": "device cuda gpu platform",
    "flagfile": "config",
}
_FLAGS_BY_SYNONYM = {word: flag for flag, words in _SYNONYMS.items() for word in words.split()}


def suggest_flag(name: str, known_names: Collection[str]) -> str:
    """Returns "; did you mean --FLAG?", or "" if `name` is no synonym or misspelling of one."""
    name = name.lower().replace("-", "_")
    return format_suggestion(_FLAGS_BY_SYNONYM.get(name, name), known_names, prefix="--")
