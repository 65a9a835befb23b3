import jax
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.networks.unit import build_unit


def test_both_domains_use_shared_blocks():
    unit = build_unit(Config(unit_width=1, unit_depth=3, unit_shared=2))
    shapes = unit.get_parameter_shapes()
    assert sorted(shapes["encoder_shared"]) == ["block1a", "block1b", "block2a", "block2b"]
    assert sorted(shapes["encoder_source"]["blocks"]) == ["block1a", "block1b"]

    def find_used_modules(domain):
        def reconstruct(params, pixels):
            return unit.decode(params, unit.encode(params, pixels, domain), domain)

        program = jax.make_jaxpr(reconstruct)(shapes, np.zeros((1, 84, 84, 1), np.float32)).jaxpr
        used = {id(variable) for equation in program.eqns for variable in equation.invars}
        leaves = zip(jax.tree.leaves_with_path(shapes), program.invars, strict=False)
        return {path[0].key for (path, _), variable in leaves if id(variable) in used}

    shared = {"encoder_shared", "decoder_shared"}
    assert find_used_modules(0) == shared | {"encoder_source", "decoder_source"}
    assert find_used_modules(1) == shared | {"encoder_target", "decoder_target"}


@pytest.mark.parametrize("fold", [1, 2, 4])
def test_latent_and_frame_shapes_do_not_depend_on_fold(fold):
    unit = build_unit(Config(unit_width=2, unit_fold=fold))
    pixels = np.zeros((3, 84, 84, 1), np.float32)
    latent = jax.eval_shape(
        lambda params: unit.encode(params, pixels, 0), unit.get_parameter_shapes()
    )
    decoded = jax.eval_shape(
        lambda params, x: unit.decode(params, x, 1), unit.get_parameter_shapes(), latent
    )
    assert latent.shape == (3, 21, 21, 8) and decoded.shape == pixels.shape
