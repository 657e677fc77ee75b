"""NumPy's spellings: the methods of `ndarray`, its protocols, and its functions."""

from ._protocols import Protocols
