"""The `play` command: records one episode of an agent as a video."""

from pathlib import Path

from jaxdqn.cli import videos
from jaxdqn.cli.agent_loading import load_command_agent
from jaxdqn.config.config import Config
from jaxdqn.envs.atari import Episode
from jaxdqn.errors import UserError
from jaxdqn.inference.evaluation import render_episode
from jaxdqn.runtime.console import log_message
from jaxdqn.runtime.rng import make_rng


def run(config: Config, given_flags: set[str]) -> None:
    output = Path(config.output)
    if output.suffix.lower() not in videos.SUFFIXES:
        raise UserError(f"--output={config.output}: name a .gif or .mp4 file")
    agent, config = load_command_agent(config, given_flags)
    episodes: list[Episode] = []
    screens = render_episode(agent, config, make_rng(config.seed, "play"), episodes.append)
    videos.write_video(output, screens)
    score, length, truncated = episodes[0]
    log_message(f"Wrote {output}: score {score:g} in {length:,} steps{', truncated' * truncated}")
