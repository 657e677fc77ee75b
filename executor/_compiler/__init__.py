"""From a program to fused loops and their memory, for any device."""

from ._axes import coalesce
from ._fusion import MAX_ROW, Role, fuse, sweep_of
from ._memory_plan import (
    MIN_DONATED_BYTES,
    Binding,
    Lowered,
    Segment,
    lay_out,
    resolve_views,
    segments_of,
)
from ._terms import (
    BOOL,
    CAST,
    CONSTANT,
    OPERAND,
    SELECT,
    Term,
    cast,
    name_of,
    operand,
    term_of,
    where,
)
