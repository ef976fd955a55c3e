"""Every function that takes host data takes the same kinds."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import qdp_jax

ROWS = np.array([[3.0, 1.0], [0.5, 0.0]])
STATES = ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)


def tensor(**options):
    torch = pytest.importorskip("torch")
    return torch.tensor(ROWS, dtype=torch.bfloat16, **options)


KINDS = {
    "mixed frame": lambda: pd.DataFrame({"a": ROWS[:, 0], "b": ROWS[:, 1] > 0}),
    "table of lists": lambda: pa.table({"x": ROWS.tolist()}),
    "bfloat16 tensor": tensor,
    "tensor in a graph": lambda: tensor(requires_grad=True).float(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_encode_takes_the_others_take(kind):
    data = KINDS[kind]()
    for function, expected in [
        (qdp_jax.encode, STATES),
        (qdp_jax.amplitude, STATES),
        (qdp_jax.fidelity_kernel, (STATES @ STATES.T) ** 2),
        (qdp_jax.upload, ROWS),
    ]:
        np.testing.assert_allclose(np.asarray(function(data)).astype(complex), expected, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [False, True])
def test_a_gpu_tensor_may_be_overwritten_after_a_pure_function(wide):
    data = tensor(device="cuda")
    data = data.double() if wide else data.float()
    states, matrix = qdp_jax.amplitude(data), qdp_jax.fidelity_kernel(data)
    data.zero_()
    np.testing.assert_allclose(states, STATES, atol=1e-6)
    np.testing.assert_allclose(matrix, (STATES @ STATES.T) ** 2, atol=1e-6)
