"""Linear algebra, as the array API standard has it. Leading axes are stacks of matrices.

A failure that depends on values, such as a singular matrix, is a `LinAlgError` that arrives late.
"""

from . import _factorizations as _factorizations
from ._functions import *  # noqa: F403
from ._functions import PINV as PINV
from ._functions import __all__ as __all__
from ._functions import eig as eig
from ._functions import eigh as eigh
from ._functions import inv as inv
from ._functions import significant as significant
from ._functions import solve as solve
from ._functions import svd as svd
from ._norms import largest as largest
