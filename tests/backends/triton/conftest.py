"""Fixtures of the tests that compile kernels."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest


@pytest.fixture(scope="module")
def worker():
    """Run functions in one process without the interpreter, which compiles a kernel that calls share only once."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
