"""Ops whose attributes are functions."""

from ._control import COND, cond, split_operands
