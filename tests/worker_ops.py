"""An operator's own ops, which the tests' workers load and their clients import."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import eagerly as eg


class RefusedError(ValueError):
    pass


@eg.define_op
def held(x, *, gate):
    """Says that it has started, by making `gate`, and goes on once that has been removed."""
    Path(gate).touch()
    while os.path.exists(gate):
        time.sleep(0.005)
    return x + 1


@eg.define_op
def keep_the_gil(x, *, seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return x


@eg.define_op(rule=lambda x: ((), np.int64))
def process_id(x):
    return np.array(os.getpid())


@eg.define_op
def refuse(x, *, how):
    class UnheardOfError(RefusedError):
        pass

    raise {"known": RefusedError, "unknown": UnheardOfError, "exit": SystemExit}[how]("not this")
