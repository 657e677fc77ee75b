"""Workers as their clients see them."""

from ._service import require
