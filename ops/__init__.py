"""Tensors and the ops on them.

An op's public function and its rule run on the client that calls it. What computes it (its
reference or its shortcut) runs there too or on a runner, and on several threads at once.
"""

from . import _numpy as _numpy
from . import cluster as cluster
from . import fft as fft
from . import linalg as linalg
from . import nn as nn
from . import random as random
from ._array._arranging import *  # noqa: F403
from ._array._conversion import *  # noqa: F403
from ._array._creation import *  # noqa: F403
from ._array._custom import *  # noqa: F403
from ._array._einsum import *  # noqa: F403
from ._array._elementwise import *  # noqa: F403
from ._array._erf import *  # noqa: F403
from ._array._indexing import *  # noqa: F403
from ._array._inspection import *  # noqa: F403
from ._array._products import *  # noqa: F403
from ._array._reductions import *  # noqa: F403
from ._array._searching import *  # noqa: F403
from ._array._shapes import *  # noqa: F403
from ._array._sorting import *  # noqa: F403
from ._core._dtypes import *  # noqa: F403
from ._core._policy import *  # noqa: F403
from ._core._scopes import *  # noqa: F403
from ._core._tensor import Tensor as Tensor
from ._core._tensor_spec import *  # noqa: F403
from ._graphs._graph import *  # noqa: F403
from ._graphs._passes import *  # noqa: F403
from ._parallel import *  # noqa: F403
from ._remote._service import *  # noqa: F403
from ._state._variable import *  # noqa: F403
from ._tracing._decorator import *  # noqa: F403
from ._transforms._control import *  # noqa: F403
