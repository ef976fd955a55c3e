"""The main job on an installed copy, for .ci/native: installed_job.py FOLDER handler|fallback"""

import sys
import warnings

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import qdp_jax

folder, route = sys.argv[1:]
assert qdp_jax.__file__.startswith(folder), qdp_jax.__file__

x = np.random.default_rng(0).random((512, 256))
pq.write_table(pa.table({"x": list(x)}), "rows.parquet")
with warnings.catch_warnings(record=True) as warned:
    states = qdp_jax.encode("rows.parquet")
    rows = qdp_jax.HostArray(x).take([3, 1])
np.testing.assert_allclose(states, x / np.linalg.norm(x, axis=1, keepdims=True), atol=1e-7)
np.testing.assert_array_equal(rows, x[[3, 1]].astype(np.float32))
kernel = qdp_jax.amplitude(x[:3], implementation="interpret")
np.testing.assert_allclose(kernel, states[:3], atol=1e-7)
assert sys.modules["qdp_jax.pallas_kernels.backend.launch"].__file__.startswith(folder)

with warnings.catch_warnings(record=True) as circuit_warned:
    circuit = qdp_jax.Circuit(2).ry(x[:, :2]).cx((0, 1))
    values = qdp_jax.expectation(circuit, "Z1")
    text = jax.jit(qdp_jax.Circuit.state).lower(circuit).as_text()
np.testing.assert_allclose(values, np.cos(x[:, :2]).prod(1), atol=1e-6)
ran_natively = "@qdp_jax_states" in text
assert (ran_natively, len(circuit_warned)) == {"handler": (True, 0), "fallback": (False, 1)}[route]

said_why = any("libqdp_ffi.so was not built" in str(warning.message) for warning in warned)
staged = qdp_jax.upload_stats().staged_bytes > 0
assert (staged, said_why) == {"handler": (True, False), "fallback": (False, True)}[route]
