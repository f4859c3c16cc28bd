"""Shares the cores among the workers of `pytest -n`."""

import os


def pytest_configure(config):
    """Each worker gets one thread for torch and BLAS, whose threads spin while they wait for one that has no core."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
