"""Python's operators, and variables."""

from ._operators import check_ahead, store
from ._variable import Variable, Write
