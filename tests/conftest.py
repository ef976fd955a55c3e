import gc
import os
import pathlib

# Both must be set before a backend starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("QDP_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / "build/kernels"))

import hypothesis
import jax
import pytest

pytest_plugins = ["tests.fixtures"]

jax.config.update("jax_numpy_rank_promotion", "raise")

# On a CPU most of the time goes into compiling, which these shorten. To test with the compiler as
# users have it, as CI does too, set JAX_DISABLE_MOST_OPTIMIZATIONS=0.
if not os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/kfd"):
    quickly = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
    jax.config.update("jax_disable_most_optimizations", quickly)
    # XLA aborts on a flag that it does not know, so later versions go without.
    if quickly and jax.__version_info__ < (0, 13):
        flags = ["opt_preset=CPU_OPT_PRESET_FAST_COMPILE", "parallel_codegen_split_count=1"]
        flags += ["use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_cpu_{flag}" for flag in flags))

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--not-yet-passed",
        action="store_true",
        help="leave out what passed in the last run, to run what was skipped for lack of a package",
    )


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache"):
        passed = terminalreporter.stats.get("passed", [])
        config.cache.set("qdp_jax/passed", [report.nodeid for report in passed])


def pytest_collection_modifyitems(config, items):
    if config.getoption("not_yet_passed"):
        passed = set(config.cache.get("qdp_jax/passed", []))
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_collection_finish():
    # Tracing makes many small objects, and each collection would walk all that the peers import.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def large():
    # The sanitizer's allocator states no limit.
    if 0 < jax.devices()[0].memory_stats()["bytes_limit"] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
