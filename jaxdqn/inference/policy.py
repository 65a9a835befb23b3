"""A network as the policy of a rollout collector."""

import functools

import jax

from jaxdqn.envs.preprocessing import push_frame
from jaxdqn.envs.rollout import Policy, StepInputs
from jaxdqn.networks.network import Network, Variables
from jaxdqn.runtime import devices
from jaxdqn.runtime.packing import PackedArrays


def observe_step(
    network: Network,
    variables: Variables,
    stacks: jax.Array,
    inputs: StepInputs,
    key: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Appends a step's frames to uint8 stacks [envs, 4, size, size].

    Returns:
        The new stacks, and their action scores [envs, actions].
    """
    frame = network.preprocessor.prepare(inputs.frame, variables["background"])
    stacks = push_frame(stacks, frame, inputs.first)
    return stacks, network.apply(variables, stacks, key).scores


def make_policy(network: Network, variables: Variables) -> Policy:
    """Returns a deterministic policy on the one device that holds `variables`."""
    (device,) = variables["background"].devices()
    program = devices.compile_for_platform(device.platform, _observe_packed_step, network)
    return functools.partial(program, variables)


def _observe_packed_step(
    network: Network, variables: Variables, stacks: jax.Array, packed: PackedArrays
) -> tuple[jax.Array, jax.Array]:
    return observe_step(network, variables, stacks, packed.unpack())
