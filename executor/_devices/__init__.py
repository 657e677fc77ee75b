"""Where values live, and binding a call to the device that runs it."""

from .._ir import MAX_AXES
from ._binding import bind
from ._checks import COPIED_VIEWS, Subgraph, bind_untrusted, check_size, is_view_path
from ._encoding import (
    MAX_NESTING,
    RETIRED_OPS,
    decode_dtype,
    decode_slot,
    decode_step,
    encode_step,
    expect,
    with_subgraphs,
)
from ._placement import device_for, run_on
from ._residents import Resident, buffer_on, transfer
from ._splitting import SplitRun
