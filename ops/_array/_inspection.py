"""The array API's constants, and what it lets a caller ask about the library."""

import math
from typing import Any

from ..._ir import Device, DeviceLike, DType
from ..._queues import devices
from .._core import DTYPES, DTypeKind, chosen_device, complex128, float16, float64, int64, isdtype

__all__ = ["__array_api_version__", "__array_namespace_info__", "e", "inf", "nan", "newaxis", "pi"]

__array_api_version__ = "2025.12"
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", __array_api_version__)

e = math.e
inf = math.inf
nan = math.nan
newaxis = None
pi = math.pi


class NamespaceInfo:
    """The array API's inspection namespace."""

    def capabilities(self) -> dict[str, Any]:
        """Which of the standard's optional features there are."""
        # A tensor may have 64 axes, but NumPy works out broadcast shapes for only 32.
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> Device:
        """Where a new tensor goes unless `device` says otherwise."""
        return chosen_device(None)

    def devices(self) -> tuple[Device, ...]:
        """Every device."""
        return devices()

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        """The dtype of each kind that is used when none is given."""
        chosen_device(device)
        return {
            "real floating": float64,
            "complex floating": complex128,
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(
        self, *, device: DeviceLike = None, kind: DTypeKind | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes of `kind`, by name. It does not count float16 among them."""
        chosen_device(device)
        standard = (dtype for dtype in DTYPES if dtype != float16)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """An object that tells which capabilities, devices and dtypes there are."""
    return NamespaceInfo()
