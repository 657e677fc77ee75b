"""The results and writes of a node that has several. Each is a node that is in no queue.

A part has its whole's place in the order, and settles with it. Any thread runs this, with LOCK
held once the whole is queued.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._node import Node, last_good, resolve
from ._program import Halt


class Access(NamedTuple):
    """What a call does with a variable."""

    position: int  # of the operand that is its value
    is_read: bool  # otherwise it is only updated, and builds on the last good version
    writes: tuple[tuple[int, int], ...]  # how many instructions come before each, and its output


class Parts:
    """Gives `whole` a part for each of its first `count` outputs and each variable it writes."""

    __slots__ = ("halt", "results", "updated", "variables", "versions", "writes")

    def __init__(
        self, whole: Node, count: int, variables: Sequence[tuple[Any, Access]] = ()
    ) -> None:
        self.results = [whole.part() for _ in range(count)]
        self.variables = variables  # until it is queued
        self.versions: Sequence[Any] = ()  # the inputs as queued, held until the caller takes them
        self.writes = [(whole.part(), access) for _, access in variables if access.writes]
        self.updated = [access.position for _, access in variables if not access.is_read]
        self.halt: Halt | None = None
        for part, _ in self.writes:
            whole.is_effect = part.is_effect = part.is_update = True
        whole.parts = self

    @property
    def nodes(self) -> list[Node]:
        return self.results + [part for part, _ in self.writes]

    def read_variables(self, whole: Node) -> None:
        """As `whole` is queued: any sooner, and it could depend on a write that waits for room."""
        for part in self.nodes:
            part.seq = whole.seq
        if self.variables:
            inputs = list(whole.inputs)
            for variable, access in self.variables:
                inputs[access.position] = resolve(variable._source, whole.seq)
            whole.inputs, self.versions = tuple(inputs), inputs

    def write_variables(self) -> None:
        written = [variable for variable, access in self.variables if access.writes]
        for variable, (part, _) in zip(written, self.writes, strict=True):
            variable._source = part
        self.variables = ()

    def settle(self, whole: Node) -> None:
        """Give each part its outcome, while `whole` has its inputs. It can be repeated."""
        if whole.failure is None:
            for part, value in zip(self.results, whole.value):  # noqa: B905
                part.value = value
            for part, access in self.writes:
                part.value = whole.value[access.writes[-1][1]]
        else:
            self._fail(whole)
        for part in self.nodes:
            part.done, part.whole = True, None
            if part.waiters:
                part.fire()
            if part.callbacks:
                whole.callbacks, part.callbacks = (whole.callbacks or []) + part.callbacks, None
        whole.parts = None

    def _fail(self, whole: Node) -> None:
        """The writes before the instruction that failed stay."""
        failure, halt = whole.failure, self.halt
        assert failure is not None
        for part in self.results:
            part.failure = failure.cause or failure
        for part, access in self.writes:
            made = [halt.outputs[index] for at, index in access.writes if halt and at <= halt.at]
            if len(made) == len(access.writes):
                part.value = made[-1]
            else:
                part.failure = failure
                before = whole.inputs[access.position]
                part.previous = made[-1] if made else last_good(before, whole)
