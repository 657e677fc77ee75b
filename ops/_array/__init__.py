"""The array API's ops."""

from . import _elementwise
from ._arranging import *  # noqa: F403
from ._arranging import CONCAT, PAD, REPEAT, ROLL, ROTATE, PadMode, Widths
from ._conversion import *  # noqa: F403
from ._conversion import numbers_fit, viewable
from ._creation import *  # noqa: F403
from ._creation import FULL, FULL_LIKE, LINSPACE
from ._custom import *  # noqa: F403
from ._einsum import *  # noqa: F403
from ._elementwise import *  # noqa: F403
from ._elementwise import ADD, SUBTRACT, as_operand, clip_promoting, compare
from ._erf import *  # noqa: F403
from ._erf import ERF, ERF_FLOAT32, GELU_FLOAT32
from ._graph_ops import GUARD, RESHAPE_COPY, SizeError
from ._indexing import *  # noqa: F403
from ._indexing import ASSIGN, SCATTER_ADD, TAKE, getitem, index_tensor, setitem
from ._inspection import *  # noqa: F403
from ._inspection import API_VERSIONS
from ._products import *  # noqa: F403
from ._products import DIAGONAL, MATMUL, conjugate
from ._reductions import *  # noqa: F403
from ._reductions import CUMULATIVE_PROD, CUMULATIVE_SUM, MAX, MIN, PROD, SUM
from ._reinterpreting import IMAG, REAL, VIEW, VIEW_COPY, view_as
from ._searching import *  # noqa: F403
from ._searching import UNIQUE
from ._shapes import *  # noqa: F403
from ._shapes import BROADCAST_TO, PERMUTE_DIMS, RESHAPE, SLICE, flattened, reversed_axes
from ._sorting import *  # noqa: F403
from ._sorting import SORT
from ._ufuncs import is_elementwise, op_of_ufunc
