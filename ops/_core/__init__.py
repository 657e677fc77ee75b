"""`Tensor`, dispatch, views and writes, and the means to declare an op."""

from ._aliasing import ViewMethods, is_watched_apart, take_again, take_pick, take_view
from ._assigning import (
    adopt_update,
    copied_if_view,
    detach_latest,
    free_queue,
    overwrite_now,
    replace_value,
    swap_source,
    update,
)
from ._axes import Ints, int_tuple, one_axis, reduced_shape, sorted_axes, with_length
from ._casts import ASTYPE, NUMBER, PACK, check_cast, copied
from ._declare import (
    CHEAP,
    DEAR,
    GIL_CHUNK,
    LIGHT,
    MODERATE,
    as_shape,
    broadcast_shape,
    composite,
    declare,
    elementwise,
    free_name,
    is_built_in,
    loop_dtypes,
    opaque,
    promoted,
    reduction,
    register_user_op,
    view,
)
from ._dispatch import (
    PYTHON_SCALARS,
    Operand,
    apply,
    apply_binary,
    apply_several,
    constant,
    new_node,
    prepare,
    scalar_array,
    up_to_date,
)
from ._dtypes import (
    DTYPES,
    DTypeKind,
    UnsupportedDTypeError,
    as_dtype,
    can_cast,
    complex128,
    float16,
    float64,
    iinfo,
    int64,
    isdtype,
    result_type,
)
from ._examples import FLAG, Example, Sampler, one_operand
from ._in_place import combine_in_place
from ._keys import (
    ARRAY,
    ELLIPSIS,
    REVERSED,
    WHOLE,
    Entry,
    Key,
    ViewEntry,
    along,
    check_bounds,
    numpy_key,
    picked,
    selected_shape,
    view_key,
)
from ._lengths import Length, as_index, fixed, present, relaxed_traces
from ._scopes import (
    TO_DEVICE,
    DeviceScope,
    Unplaced,
    apply_on,
    beside,
    brought_to,
    chosen_device,
    move,
    placement,
    scopes,
    stacked,
)
from ._symbols import Symbol, TraceFrame, current_tracer, open_traces
from ._tensor import History, Role, Tensor
from ._tensor_spec import TensorSpec
from ._tracer import Tracer, bind_program, trace
from ._views import (
    STALE,
    View,
    ViewPath,
    expire_views,
    follow,
    live_views,
    locate,
    prune_dead,
    spec_at,
)
