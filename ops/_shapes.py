"""Ops that rearrange axes."""

from ._aliasing import take_view
from ._conversion import asarray
from ._declare import view

__all__ = ["permute_dims"]

PERMUTE_DIMS = view("permute_dims", lambda x, *, axes: x.transpose(axes))


def permute_dims(x, /, axes):
    return take_view(PERMUTE_DIMS, asarray(x), axes=tuple(axes))
