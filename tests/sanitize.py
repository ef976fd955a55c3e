"""Runs the GPU tests under NVIDIA's compute-sanitizer: `python -m tests.sanitize [pytest options]`.

It also plants a fault, and fails unless the tool reports that.
"""

import concurrent.futures
import os
import pathlib
import re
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
_ENVIRONMENT = {
    # With CUDA graphs on, loops can fault under the tool, even in a program without qdp_jax.
    "XLA_FLAGS": "--xla_gpu_enable_command_buffer=",
    **os.environ,
    # The tool must know each array's size. With "platform" or "address", overruns go unseen.
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
# These start a process, which would wait for the tool for ever.
_SELECTED = (
    "not (leaves_the_gpu or command_buffers or graph_is_captured or follows_the_driver"
    " or two_processes_share)"
)
# These would not fit the card side by side, so they make one share.
_LARGE = re.compile("30_qubits|thirty_qubits|2_to_the_31")
# A share that is still running after this many seconds is stopped, and fails.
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


def _start(folder, name, *command):
    with open(f"{folder}/{name}", "w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=_ENVIRONMENT, process_group=0)


def _output(folder, name, process, deadline):
    ending = ""
    try:
        process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ending = f"\nThis was stopped after {_LIMIT:.0f} s."
    return pathlib.Path(folder, name).read_text() + ending


def _failures(folder, share, tests, deadline):
    """Runs the tests. A fault spoils the CUDA context, so those after one get a new process."""
    command = *_MEMCHECK, "-m", "pytest", "-xv", "--tb=short", "-p", "no:cacheprovider"
    failures = []
    while tests and time.monotonic() < deadline:
        name = f"{share}-{len(failures)}"
        run = _start(folder, name, *command, *tests)
        output = _output(folder, name, run, deadline)
        print(output, flush=True)
        if run.returncode == 0:
            return failures
        started = [test for test in tests if f"\n{test} " in output]
        if not started:
            break
        failures.append(f"Failed at or before {started[-1]}")
        tests = [test for test in tests if test not in started]
    return failures + [f"Not run: {test}" for test in tests]


def main(folder, options):
    deadline = time.monotonic() + _LIMIT
    collect = "-m", "pytest", "--collect-only", "-q", "-m", "gpu", "-k", _SELECTED, *options
    planted = _start(folder, "planted", *_MEMCHECK, "-c", _ONE_ROW_TOO_MANY)
    listing = _output(folder, "list", _start(folder, "list", sys.executable, *collect), deadline)
    tests = [line for line in listing.splitlines() if line.startswith("tests/") and "::" in line]
    small, count = [test for test in tests if not _LARGE.search(test)], min(os.cpu_count(), 15)
    shares = [[*filter(_LARGE.search, tests)], *(small[k::count] for k in range(count))]
    with concurrent.futures.ThreadPoolExecutor(len(shares)) as pool:
        runs = [pool.submit(_failures, folder, *each, deadline) for each in enumerate(shares)]
    report = _output(folder, "planted", planted, deadline)
    if "Invalid __global__ write" not in report:
        sys.exit(f"compute-sanitizer missed a planted fault, so it would miss others:\n{report}")
    if not tests:
        sys.exit(f"No GPU test was found:\n{listing}")
    if failures := [failure for run in runs for failure in run.result()]:
        sys.exit("\n".join(failures))
    passed = sum(log.read_text().count("PASSED") for log in pathlib.Path(folder).iterdir())
    print(f"compute-sanitizer found the planted fault, and none in {passed} tests.")
    if passed < len(tests):
        print(f"{len(tests) - passed} more were skipped, and so not checked.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        main(logs, sys.argv[1:])
