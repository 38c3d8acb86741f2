"""Settings that every test shares: one thread, a fixed seed, and repeatable Hypothesis runs."""

import pytest
import torch
from hypothesis import HealthCheck, settings

from boundprop import fusion

torch.set_num_threads(1)

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--fuzz-cases", type=int, default=1400, help="cases for the soundness fuzzer")
    parser.addoption("--fuzz-seed", type=int, default=0, help="seed of the soundness fuzzer")
    parser.addoption("--fuzz-shrink", action="store_true", help="shrink the fuzzer's failures")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def as_written(monkeypatch):
    """Calling it turns the compiler off, as on a GPU."""

    def switch():
        monkeypatch.setattr(fusion, "DEVICES", set())
        fusion._call.cache_clear()

    yield switch
    fusion._call.cache_clear()
