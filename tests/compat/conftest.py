import jax
import pytest


@pytest.fixture
def peers_broadcast():
    with jax.numpy_rank_promotion("allow"):
        yield
