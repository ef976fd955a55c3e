"""Input on the device, 1 GiB of states out: the encoders, the floor, plain JAX and Mahout QDP."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks import cases, plain
from benchmarks.timing import device_ms
from tests import oracle

HEADLINE_QUBITS = (8, 12, 16, 20, 24)
# The peers sum phases naively, and are not held to this library's accuracy.
PEER_BOUND = 1e-3


@dataclasses.dataclass
class Case:
    name: str
    qubits: int
    out_bytes: int
    width: int = 0
    is_wide: bool = False

    def __post_init__(self) -> None:
        self.dtype = "complex128" if self.is_wide else "complex64"
        self.count = max(self.out_bytes // np.dtype(self.dtype).itemsize >> self.qubits, 1)
        is_headline = self.qubits in HEADLINE_QUBITS or self.width > 0
        self.has_peers = self.name in oracle.ENCODINGS and is_headline and not self.is_wide
        self.compiled: dict[str, Any] = {}

    def load(self) -> None:
        real = "float64" if self.is_wide else "float32"
        host = cases.rows(self.name, self.qubits, self.count, self.width, real)
        self.checked = np.array([self.count - 1] if self.qubits > 16 else [0, self.count - 1])
        self.expected = cases.expected(self.name, self.qubits, host[self.checked])
        with jax.enable_x64(self.is_wide):
            self.x = qdp_jax.upload(host)

    def compile(self, who: str) -> None:
        ours = cases.encoder(self.name, self.qubits, dtype=self.dtype)
        function = {"ours": ours, "vmap": jax.vmap(ours)}.get(who)
        with jax.enable_x64(self.is_wide):
            jitted = jax.jit(function or plain.encoder(self.name, self.qubits))
            self.compiled[who] = jitted.lower(self.x).compile()

    def calls(self) -> dict[str, Callable[[], Any]]:
        calls = {who: functools.partial(self._run, who) for who in self.compiled}
        if has_mahout() and (self.has_peers or (self.name == "iqp" and self.is_wide)):
            calls["Mahout"] = _mahout(self)
        return calls

    def _run(self, who: str) -> jax.Array:
        with jax.enable_x64(self.is_wide):
            return self.compiled[who](self.x)

    def error(self, who: str, states: Any) -> float:
        with jax.enable_x64(self.is_wide):
            chosen = states[self.checked].cpu() if who == "Mahout" else _take(states, self.checked)
        bound = (1e-12 if self.is_wide else 5e-6) if who in ("ours", "vmap") else PEER_BOUND
        return cases.check(f"{who}, {self.name}, {self.qubits}", chosen, self.expected, bound)


_take = jax.jit(lambda states, index: states[index])


def _lower(job: tuple[str, int, str, tuple[int, ...], np.dtype]) -> None:
    name, qubits, dtype, shape, given = job
    with jax.enable_x64(dtype == "complex128"):
        jax.jit(cases.encoder(name, qubits, dtype=dtype)).lower(jax.ShapeDtypeStruct(shape, given))


def has_mahout() -> bool:
    return jax.default_backend() == "gpu" and importlib.util.find_spec("qumat_qdp") is not None


def _mahout(case: Case) -> Callable[[], Any]:
    """Mahout takes phases only from the host, and IQP parameters only as float64."""
    import torch
    from qumat_qdp import QdpEngine

    engine = QdpEngine(0, precision="float64" if case.is_wide else "float32")
    x = torch.from_dlpack(case.x).reshape(case.count, -1)
    if case.name == "phase":
        x = x.double().cpu().numpy()
    elif case.name in ("basis", "iqp", "iqp_z"):
        x = x.long() if case.name == "basis" else x.double()

    def call() -> Any:
        states = torch.from_dlpack(engine.encode(x, case.qubits, case.name.replace("_", "-")))
        torch.cuda.synchronize()
        return states

    return call


def rates(size: int) -> dict[str, float]:
    """Bytes a millisecond that a fill and a copy move, by the best of JAX and PyTorch."""
    source = jax.random.uniform(jax.random.key(0), (size // 4,))
    fill, copy = jax.jit(lambda x: jnp.full(source.shape, x)), jax.jit(jnp.negative)
    calls = {"fill jax": functools.partial(fill, source[0]), "copy jax": lambda: copy(source)}
    if has_mahout():
        import torch

        theirs = torch.from_dlpack(source)
        target = torch.empty_like(theirs)
        calls["fill torch"] = lambda: (target.fill_(1.5), torch.cuda.synchronize())
        calls["copy torch"] = lambda: (target.copy_(theirs), torch.cuda.synchronize())
    times = device_ms(calls)
    best = {job: min(ms for name, ms in times.items() if job in name) for job in ("fill", "copy")}
    return {"fill": size / best["fill"], "copy": 2 * size / best["copy"]}


def _cases(quick: bool) -> list[Case]:
    size = 1 << (16 if quick else 30 if jax.default_backend() == "gpu" else 27)
    if quick:
        return [Case("angle", 8, size), Case("iqp", 8, size), Case("phase", 4, size, is_wide=True)]
    if jax.default_backend() != "gpu":
        return [Case(name, 16, size) for name in oracle.ENCODINGS]
    counts = range(4, 25, 2)
    return [
        *(Case(name, n, size) for name in (*oracle.ENCODINGS, *cases.PRESETS) for n in counts),
        Case("amplitude", 10, size, 784),
        Case("amplitude", 12, size, 3072),
        *(Case(name, n, size, is_wide=True) for name in oracle.ENCODINGS for n in counts),
    ]


def run(quick: bool) -> Iterator[cases.Row]:
    every = _cases(quick)
    cases.in_parallel(Case.load, sorted(every, key=lambda case: -case.qubits))
    headline = [case for case in every if case.has_peers]
    jobs = [(case, "ours") for case in every]
    types = [(c.name, c.qubits, c.dtype, c.x.shape, c.x.dtype) for c, _ in jobs]
    cases.fill_kernel_cache(_lower, types)
    jobs += [(case, who) for who in ("plain", "vmap") for case in headline]
    cases.in_parallel(lambda job: job[0].compile(job[1]), jobs)

    rate = rates(every[0].out_bytes)
    yield {"encoding": "hardware", **{f"{job} GB/s": value / 1e6 for job, value in rate.items()}}
    for start in range(0, len(every), 22):
        group = every[start : start + 22]
        calls = {
            (k, who): call for k, case in enumerate(group) for who, call in case.calls().items()
        }
        errors = {}
        for (k, who), call in list(calls.items()):
            try:
                errors[k, who] = group[k].error(who, call())
            except (AssertionError, RuntimeError) as fault:
                if who != "Mahout":
                    raise
                print(f"Mahout is left out of a row: {fault}", file=sys.stderr)
                del calls[k, who]
        times = device_ms(calls, rounds=5)
        for k, case in enumerate(group):
            yield _row(
                case, rate, errors[k, "ours"], {who: t for (j, who), t in times.items() if j == k}
            )


def _row(case: Case, rate: dict[str, float], error: float, times: dict[str, float]) -> cases.Row:
    out_bytes = case.count * np.dtype(case.dtype).itemsize << case.qubits
    floor = (case.x.nbytes + out_bytes) / rate["copy" if case.name == "amplitude" else "fill"]
    return {
        "encoding": case.name + (f" of {case.width}" if case.width else ""),
        "dtype": case.dtype,
        "qubits": case.qubits,
        "ms": times["ours"],
        "floor ms": floor,
        "share": floor / times["ours"],
        **{f"{who} ms": times.get(who) for who in ("vmap", "plain", "Mahout")},
        "temporaries": case.compiled["ours"].memory_analysis().temp_size_in_bytes / out_bytes,
        "error": error,
    }
