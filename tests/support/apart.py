"""Runs a test module's function in a fresh process, whose memory and limits are its own."""

import inspect
import runpy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def run_apart(function, *args):
    # pytest gives test modules names that no other process can import.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, inspect.getfile(function), function.__name__, args).result()


def _call(path, name, args):
    return runpy.run_path(path)[name](*args)
