"""Following values from op to op, and the backward pass."""

from . import _stand_ins
from ._backward import Tape, apply_pointwise, differentiate, pull_back, unify
from ._eager_tracer import is_followed, override, traced_eagerly
from ._primitives import (
    SCALE,
    STOP_GRADIENT,
    Like,
    after,
    as_one_op,
    fit,
    is_settled,
    is_small_part,
    isolated,
    laid_out_as,
    like,
    scale,
    stop_gradient,
    widened,
    zeros_as,
)
from ._record import Record
from ._recorder import LostGradientError, Recorder, is_inexact
from ._table import Derivative, describe, differentiable, pointwise, table
