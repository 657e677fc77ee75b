"""Derivatives of copies between devices. Collectives are made of these, and need none."""

from typing import Any

from ...ops._core import TO_DEVICE, Tensor, move
from ...ops._parallel import PACK_COMPONENTS, SHAPED_AS, UNPACK_COMPONENTS, depth
from .._core import differentiable, like, zeros_as


def _copy_back(g: Tensor, x_like: Any) -> Tensor:
    """A value read from equal components is as much their mean as it is any one of them."""
    source, share = x_like.device, 1
    while depth(source) > depth(g.device):
        source, share = source.components[0], share * len(source.components)
    return g if share == 1 else move(g / share, x_like.device)


def _pack_again(g: tuple[Tensor | None, ...], out: tuple[Tensor, ...], x_like: Any) -> Any:
    pairs = zip(g, out, strict=True)
    return x_like.device.pack([zeros_as(like(part)) if gi is None else gi for gi, part in pairs])


differentiable(TO_DEVICE, "x", x=_copy_back, linear="jointly")
differentiable(PACK_COMPONENTS, "*parts", together=lambda g: g.device.unpack(g), linear="jointly")
differentiable(UNPACK_COMPONENTS, "x", x=_pack_again)
differentiable(SHAPED_AS, "x, model", x=lambda g: g, linear="jointly")
