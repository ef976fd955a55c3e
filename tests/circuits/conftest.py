import pytest

from tests.circuits import engines

implementation = pytest.fixture(engines.implementation)
