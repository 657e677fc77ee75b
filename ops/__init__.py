"""Tensors and the ops on them.

An op's public function and its rule run on the client that calls it. What computes it (its
reference or its shortcut) runs there too or on a runner, and on several threads at once.
"""

from ._tensor import Tensor as Tensor

# isort: split
from . import _numpy_calls as _numpy_calls
from . import cluster as cluster
from . import fft as fft
from . import linalg as linalg
from . import nn as nn
from . import random as random
from ._arranging import *  # noqa: F403
from ._control import *  # noqa: F403
from ._conversion import *  # noqa: F403
from ._creation import *  # noqa: F403
from ._custom import *  # noqa: F403
from ._device import *  # noqa: F403
from ._dtypes import *  # noqa: F403
from ._einsum import *  # noqa: F403
from ._elementwise import *  # noqa: F403
from ._erf import *  # noqa: F403
from ._function import *  # noqa: F403
from ._graph import *  # noqa: F403
from ._graph_passes import *  # noqa: F403
from ._indexing import *  # noqa: F403
from ._inspection import *  # noqa: F403
from ._parallel import *  # noqa: F403
from ._products import *  # noqa: F403
from ._reductions import *  # noqa: F403
from ._searching import *  # noqa: F403
from ._service import *  # noqa: F403
from ._shapes import *  # noqa: F403
from ._sorting import *  # noqa: F403
from ._tensor_spec import *  # noqa: F403
from ._variable import *  # noqa: F403

# isort: split
from . import _relaxed_function as _relaxed_function
