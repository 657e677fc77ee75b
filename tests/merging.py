"""Having the engine merge ops into compiled loops, without waiting for a plan to be hot."""

import operator
from contextlib import contextmanager

import pytest

import eagerly as eg


@contextmanager
def merging_at_once():
    """Plans that are made in this block get their compiled loops before their first use."""
    assert eg.warm_up()
    from eagerly.cpu import _engine, _planning

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_engine, "in_background", operator.call)
        patch.setattr(_planning, "_uses_before_merging", lambda program: 0)
        patch.setattr(_planning, "has_room", lambda: True)
        _planning.plan.cache_clear()
        yield
