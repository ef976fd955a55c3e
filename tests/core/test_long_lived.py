"""What keeps a process healthy over many calls: shared and bounded code, and no hangs."""

import gc
import os
import subprocess
import sys
import textwrap
import weakref
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax._arithmetic import turns
from qdp_jax._core import programs
from qdp_jax._core.row_counts import RowCounts
from qdp_jax._eager import job
from qdp_jax._upload import transfer
from tests import oracle
from tests.encodings.test_functions import compilations  # noqa: F401
from tests.upload.common import KEEP_BYTECODE

X = oracle.sample("phase", 2, (32,))


@pytest.fixture
def rounding():
    """From here on, counts from 17 to 31 are run as 32."""
    job._remembered.cache_clear()
    job._row_counts.cache_clear()

    def prime(encode):
        for count in (1, 2, 32):
            encode(X[:count])

    return prime


def test_only_small_counts_that_keep_changing_are_rounded():
    counts = RowCounts(largest=256)
    sizes = [counts.choose(count) for count in (64, 100, 7, 3, 129, 100, 7, 257, 0)]
    assert sizes == [64, 100, 7, 16, 256, 100, 7, 257, 0]
    assert [counts.choose(50) for _ in range(33)] == [64] * 31 + [50] * 2
    assert {counts.choose(count) for count in [40, 41] * 100} == {64}


@pytest.mark.parametrize("route", ["direct", "handler", "device"])
def test_many_row_counts_share_their_code(route, rounding, compilations, monkeypatch):  # noqa: F811
    monkeypatch.setattr(transfer, "DIRECT_BYTES", 1 if route == "handler" else 1 << 20)
    device = jax.devices()[-1]

    def encode(x):
        rows = jax.device_put(x, device) if route == "device" else x
        return qdp_jax.encode(rows, encoding="phase")

    rounding(encode)
    compilations.clear()
    for count in (17, 24, 31):
        states = encode(X[:count])
        assert (states.shape, states.committed) == ((count, 4), route == "device")
        assert oracle.error(states, oracle.phase(X[:count])) < 5e-6
    # A GPU compiles the cut, and the filling, for each count.
    assert len(compilations) <= (0 if device.platform == "cpu" else 6)
    broken = X[:20].copy()
    broken[19, 1] = np.inf
    with pytest.raises(qdp_jax.InvalidRowError, match=r"Row 19 .* inf in column 1"):
        encode(broken)


def test_rounded_rows_keep_64_bits(rounding, x64):
    for count in (1, 2, 5):
        x = jnp.asarray(X[:count], np.float64)
        assert oracle.error(qdp_jax.encode(x, encoding="phase"), oracle.phase(X[:count])) < 1e-12


def test_kernel_matrices_of_many_row_counts_share_their_code(compilations):  # noqa: F811
    states = oracle.phase(X)
    expected = np.abs(states.conj() @ states.T) ** 2
    for rows, columns in [(1, 1), (2, 2), (32, 16), (17, 5), (30, 9)]:
        compilations.clear()
        matrix = qdp_jax.fidelity_kernel(X[:rows], X[:columns], encoding="phase")
        np.testing.assert_allclose(matrix, expected[:rows, :columns], atol=3e-6)
    assert len(compilations) <= (jax.default_backend() != "cpu")


def test_code_is_freed_when_the_cache_drops_it():
    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    programs.compiled.cache_clear()
    before = live()
    qdp_jax.encode(np.ones((3, 7)), encoding=lambda rows: qdp_jax.angle(rows[:, :1]))
    qdp_jax.angle(jax.device_put(np.ones((11, 1), np.float32)))
    assert live() >= before + 2
    for number in range(programs.MAX_PROGRAMS):
        programs.compiled(jnp.sum, number)
    assert live() <= before + 1  # The first upload opens the handler.


def test_a_sweep_over_factors_frees_their_tables():
    dtype = np.dtype(np.float32)
    first = weakref.ref(turns.table(dtype, Fraction(1, 1009))[0])
    assert first() is not None
    for numerator in range(2, 300):
        turns.table(dtype, Fraction(numerator, 1009))
    assert first() is None


def run(program):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    options = {"capture_output": True, "text": True, "timeout": 120, "check": True}
    return subprocess.run(command, env=os.environ | KEEP_BYTECODE, **options).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_too_little_address_space_is_a_memory_error():
    output = run("""
        import jax, numpy as np, psutil, resource, qdp_jax
        jax.config.update("jax_platforms", "cpu")
        qdp_jax.encode(np.ones((32, 2)), encoding="angle")
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, -1))
        x = np.ones((32, 24), np.float32)

        def attempt(function, *arguments, **keywords):
            try:
                print(function(*arguments, **keywords).shape)
            except MemoryError as error:
                print(error)

        attempt(qdp_jax.encode, x, encoding="angle")
        attempt(qdp_jax.angle, x)
        attempt(qdp_jax.angle, jax.device_put(x))
        attempt(qdp_jax.fidelity_kernel, np.ones((1, 351)), encoding="iqp", memory_limit=1 << 40)
        qdp_jax._core.memory.free_bytes = lambda device: None
        attempt(qdp_jax.encode, x, encoding="angle")
    """)
    *foreseen, kernel, unforeseen = output.splitlines()
    assert ["are free" in line for line in foreseen] == [True] * 3
    assert "One pair of 26-qubit states" in kernel
    assert "RESOURCE_EXHAUSTED" in unforeseen


def test_a_process_forked_after_jax_started_is_refused():
    output = run("""
        import jax, os, qdp_jax
        jax.config.update("jax_platforms", "cpu")

        def in_child(*calls):
            if os.fork() == 0:
                for call in calls:
                    try:
                        print(call([[0, 1]]).shape, flush=True)
                    except RuntimeError as error:
                        print(error, flush=True)
                os._exit(0)
            os.wait()

        in_child(qdp_jax.encode)
        jax.devices()
        in_child(qdp_jax.encode, qdp_jax.fidelity_kernel, qdp_jax.upload)
    """)
    before, *after = output.splitlines()
    assert before == "(1, 2)"
    assert ["get_context('spawn')" in line for line in after] == [True] * 3
