"""The agent that a run starts with: randomly initialized, or with layers from a donor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options.learning import TransferOptions
from jaxdqn.config.options.network import PreprocessingOptions
from jaxdqn.envs.preprocessing import estimate_background
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.inference.agent import Agent, load_agent
from jaxdqn.networks.heads import HEADS
from jaxdqn.networks.network import Params, Variables, build_network
from jaxdqn.runtime.console import log_message
from jaxdqn.runtime.rng import make_key, make_rng
from jaxdqn.storage.serialization import Checkpoint, compute_checksum
from jaxdqn.transfer import layer_copying

_FRAME_FLAGS = tuple(get_options(PreprocessingOptions))
_TORSO_FLAGS = ("network", "layer_norm", "layer_norm_scope")


class InitialAgent(NamedTuple):
    variables: Variables
    origin: dict[str, Any]  # JSON: what was copied, and from where. Empty without a donor.

    @property
    def copied_layers(self) -> list[str]:
        return list(self.origin.get("layers", []))


def initialize_agent(config: Config, checkpoint: Checkpoint | None) -> InitialAgent:
    """Returns host arrays. A resume gets zeros to restore into, and never reads its donor."""
    network = build_network(config)
    if checkpoint:
        params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), network.get_parameter_shapes())
        background = np.zeros((FRAME_SIZE, FRAME_SIZE), np.uint8)
        return InitialAgent(
            Variables(params=params, background=background), checkpoint.notes["origin"]
        )

    params = jax.device_get(network.init(make_key(config.seed, "network")))
    origin: dict[str, Any] = {}
    if config.transfer_from:
        params, origin = _copy_from_donor(config, params)
    else:
        check_no_transfer_flags(config)
    return InitialAgent(Variables(params=params, background=estimate_background(config)), origin)


def describe_model(model: Any) -> dict[str, Any]:
    """Returns the `origin` entry of a teacher or translator, which identifies it after a move."""
    entry = {"step": model.step, "checksum": compute_checksum(model.params)}
    return entry | ({"inherited_steps": model.inherited_steps} if isinstance(model, Agent) else {})


def check_same_model(
    config: Config, checkpoint: Checkpoint | None, flag: str, entry: dict[str, Any] | None
) -> None:
    """Refuses a resume if `entry`, from `describe_model`, is not the model that it learned from."""
    expected = checkpoint.notes["origin"].get(flag) if checkpoint else entry
    if (expected and expected["checksum"]) != (entry and entry["checksum"]):
        raise UserError(
            f"--{flag}={getattr(config, flag)} is not the one that {config.workdir} "
            "was trained with; give that one, or a new --workdir"
        )


def load_donor(config: Config) -> Agent:
    with prefix_errors("--transfer_from"):
        return load_agent(config.transfer_from, config.checkpoint, config.extension)


def inherit_donor_settings(settings: Mapping[str, Any], donor: Config) -> dict[str, Any]:
    """Returns `settings`, with the donor's value for each torso and frame flag that they lack."""
    inherited = _TORSO_FLAGS if settings.get("transfer_any_frames") else _TORSO_FLAGS + _FRAME_FLAGS
    return {name: getattr(donor, name) for name in inherited} | dict(settings)


def apply_donor_defaults(config: Config, stored: Config | None) -> Config:
    """Takes the torso and frame flags that the user has not set from the donor.

    A resume takes them from `stored`, the settings of the run, and so never reads the donor.
    """
    explicit_names = {
        *_TORSO_FLAGS,
        *_FRAME_FLAGS,
        "transfer_any_frames",
    } - config.get_defaulted_names()
    settings = {name: getattr(config, name) for name in explicit_names}
    return dataclasses.replace(
        config, **inherit_donor_settings(settings, stored or load_donor(config).config)
    )


def select_layers_to_copy(
    config: Config, initial_params: Params, donor_config: Config, donor_params: Params
) -> list[str]:
    """Returns the layers to copy, or raises `UserError`. Parameter shapes suffice as arguments."""
    same_actions = donor_config.action_ids == config.action_ids
    layers = layer_copying.resolve_layer_names(
        config.transfer_layers,
        initial_params,
        donor_params,
        same_actions,
        _get_head_signature(config) == _get_head_signature(donor_config),
    )
    layer_copying.copy_layers(initial_params, donor_params, layers)
    differences = config.format_differing_flags(donor_config, _FRAME_FLAGS)
    if differences and not config.transfer_any_frames:
        raise UserError(
            f"--transfer_from={config.transfer_from} was trained on differently preprocessed "
            f"frames; use {differences}, or --transfer_any_frames to copy regardless"
        )
    return layers


def check_no_transfer_flags(config: Config) -> None:
    """Raises `UserError` if a transfer flag is set. Call it when there is no donor."""
    defaults = Config()
    for name in get_options(TransferOptions):
        if getattr(config, name) != getattr(defaults, name):
            raise UserError(
                f"--{name}={config.to_settings()[name]} requires --transfer_from "
                "(a run or export directory)"
            )


def _get_head_signature(config: Config) -> tuple[Any, ...]:
    """Returns what gives the head's outputs their meaning, apart from their shape."""
    head = config.head if config.trainer in OPTIONS["head"].trainers else "scalar"
    if head not in HEADS:
        return head, config.extension_options
    return (head, config.v_min, config.v_max) if head == "categorical" else (head,)


def _copy_from_donor(config: Config, initial_params: Params) -> tuple[Params, dict[str, Any]]:
    donor = load_donor(config)
    donor_params = jax.device_get(donor.params)
    layers = select_layers_to_copy(config, initial_params, donor.config, donor_params)
    if config.transfer_shuffle:
        donor_params = layer_copying.shuffle_weights(donor_params, make_rng(config.seed, "shuffle"))

    differences = config.format_differing_flags(donor.config, _FRAME_FLAGS)
    other_layers = sorted(initial_params.keys() - layers)
    log_message(
        f"Copied {', '.join(layers)}{', shuffled,' if config.transfer_shuffle else ''} from "
        f"{config.transfer_from} ({donor.config.game}, {donor.config.trainer}, step {donor.step:,})"
        + (f", which had {differences}" if differences else "")
        + (f"; randomly initialized: {', '.join(other_layers)}" if other_layers else "")
    )
    params = layer_copying.copy_layers(initial_params, donor_params, layers)
    factors = config.transfer_shrink, config.transfer_perturb
    return layer_copying.shrink_and_perturb(params, initial_params, layers, *factors), {
        "donor": config.transfer_from,
        "game": donor.config.game,
        "trainer": donor.config.trainer,
        "step": donor.step,
        "inherited_steps": donor.inherited_steps,
        "checksum": compute_checksum(donor.params),
        "layers": layers,
        "shuffled": config.transfer_shuffle,
    }
