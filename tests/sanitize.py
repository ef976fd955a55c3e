"""Runs the GPU tests under NVIDIA's compute-sanitizer: `python -m tests.sanitize [pytest options]`.

It first plants a fault, and stops unless the tool reports that.
"""

import concurrent.futures
import os
import signal
import subprocess
import sys
import tempfile
import time

_MEMCHECK = [
    "compute-sanitizer",
    "--error-exitcode=9",
    # The default of 10 seconds can pass while Python imports.
    "--launch-timeout=300",
    # XLA probes the driver with calls that may fail.
    "--report-api-errors=no",
    # The tool crashes when it follows several processes, so each share of the tests gets its own.
    "--target-processes=application-only",
    # XLA's scatter, in any program, reads an index for its spare threads and then ignores it.
    "--kernel-name-exclude=kns=input_scatter_fusion",
    sys.executable,
]
# The tool must know each array's size. With "platform" or "address", overruns go unseen.
_ENVIRONMENT = os.environ | {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
# The first three start a process, which would wait for the tool for ever. The others would not fit
# the card side by side.
_SELECTED = (
    "not (leaves_the_gpu or command_buffers or graph_is_captured or 30_qubits or 2_to_the_31)"
)
# A share that takes longer than this many seconds is stopped, and fails.
_LIMIT = float(os.environ.get("QDP_SANITIZE_LIMIT", 900))
_ONE_ROW_TOO_MANY = """
import jax
from qdp_jax._core.backends import device_target
from qdp_jax.pallas_kernels.backend import launch, ops

def kernel(x_ref, out_ref):
    rows = ops.positions(32, 0)
    ops.store(out_ref, rows, 0, ops.load(x_ref, rows, 0, rows < 31))

def copy(x):
    out, target = jax.ShapeDtypeStruct(x.shape, x.dtype), device_target(jax.devices()[0], "pallas")
    return launch.launch(kernel, [x], [out], name="planted", programs=1, warps=1, target=target)

jax.block_until_ready(jax.jit(copy)(jax.numpy.ones((31, 1))))
"""


def _output(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=_ENVIRONMENT, text=True, **pipes).stdout


def main(options):
    selection = "-m", "gpu", "-k", _SELECTED, *options
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        planted = thread.submit(_output, *_MEMCHECK, "-c", _ONE_ROW_TOO_MANY)
        listing = _output(sys.executable, "-m", "pytest", "--collect-only", "-q", *selection)
    report = planted.result()
    if "Invalid __global__ write" not in report:
        sys.exit(f"compute-sanitizer missed a planted fault, so it would miss others:\n{report}")
    tests = [line for line in listing.splitlines() if line.startswith("tests/") and "::" in line]
    if not tests:
        sys.exit(f"No GPU test was found:\n{listing}")
    shares = min(os.cpu_count(), len(tests), 15)
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for share in range(shares):
            command = [*_MEMCHECK, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
            with open(f"{folder}/{share}", "w") as log:
                command += tests[share::shares]
                settings = {"env": _ENVIRONMENT, "process_group": 0}
                runs.append(subprocess.Popen(command, stdout=log, stderr=log, **settings))
        deadline = time.monotonic() + _LIMIT
        for share, run in enumerate(runs):
            try:
                run.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                os.killpg(run.pid, signal.SIGKILL)
                run.wait()
                print(f"Share {share} was stopped after {_LIMIT:.0f} s:")
            with open(f"{folder}/{share}") as log:
                print(log.read(), flush=True)
    sys.exit(any(run.returncode for run in runs))


if __name__ == "__main__":
    main(sys.argv[1:])
