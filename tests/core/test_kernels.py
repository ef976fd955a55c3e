"""Ways through the kernels that small inputs with the default tiles do not take."""

import functools

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import qiskit
from qdp_jax.pallas_kernels import tiles
from qdp_jax.pallas_kernels.normalise import normalised_states
from tests import oracle
from tests.core.common import each_kernel_mode


def target_of(implementation):
    if implementation == "interpret":
        return tiles.INTERPRETER
    platform = "rocm" if "rocm" in jax.devices()[0].client.platform_version else "cuda"
    return tiles.Target(platform, jax.devices()[0].device_kind)


@each_kernel_mode
@pytest.mark.parametrize("lag", [None, 0], ids=["two launches", "programs that give up waiting"])
def test_long_rows(lag, implementation):
    x = oracle.sample("angle", 700, (3,))
    x[1, -1] = np.nan
    kernel = functools.partial(
        normalised_states,
        out=jax.ShapeDtypeStruct((3, 1024), np.complex64),
        working_dtype=np.float32,
        tolerance=None,
        fill=np.nan,
        tile=tiles.NormaliseTile(1, 128, 2, lag),
        target=target_of(implementation),
    )
    states = np.asarray(jax.jit(kernel)(x))
    assert np.isnan(states[1]).all()
    assert oracle.error(states[::2], oracle.amplitude(x[::2])) < 5e-6


def test_unmeasured_cards_get_the_safe_tiles():
    for kind in ("NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090", "gfx942", ""):
        assert tiles.normalise_tile(1 << 16, 1 << 16, 4, tiles.Target("cuda", kind)).lag is None
    assert tiles.normalise_tile(1 << 16, 1 << 16, 4, tiles.Target("cuda", "NVIDIA H200")).lag


@each_kernel_mode
@pytest.mark.parametrize(
    ("function", "reference", "width"),
    [
        (qdp_jax.amplitude, oracle.amplitude, 20_000),
        (qdp_jax.angle, oracle.angle, 14),
        (qdp_jax.iqp_z, oracle.iqp_z, 11),
        (
            functools.partial(qdp_jax.angle, order="big"),
            functools.partial(oracle.angle, order="big"),
            10,
        ),
        (qdp_jax.iqp, oracle.iqp, 91),
        (qiskit.zz_feature_map, oracle.zz_feature_map, 8),
    ],
)
def test_backward_kernels_match_finite_differences(function, reference, width, implementation):
    rng = np.random.default_rng(0)
    x, direction = oracle.sample("angle", width, (3,)), rng.normal(size=(3, width))
    slope = (reference(x + 1e-7 * direction) - reference(x - 1e-7 * direction)) / 2e-7
    # The rows' cotangents differ widely in size, and the invalid row's is NaN.
    sizes = np.array([1e-20, np.nan, 1e20])
    cotangent = rng.normal(size=(*slope.shape, 2)).view(complex)[..., 0]
    x[1, 0] = np.inf

    @jax.jit
    def pull_back(x, cotangent):
        return jax.vjp(functools.partial(function, implementation=implementation), x)[1](cotangent)

    gradient = np.asarray(pull_back(x, (cotangent * sizes[:, None]).astype(np.complex64))[0])
    np.testing.assert_array_equal(gradient[1], 0)
    gradient = gradient[::2] / sizes[::2, None]
    misses = np.sum(gradient * direction[::2], 1) - np.sum(cotangent * slope, 1).real[::2]
    assert (np.abs(misses) < 2e-5 * np.linalg.norm(gradient, axis=1)).all()
