"""The results and writes of a node that has several. Each is a node that is in no queue.

A part has its whole's place in the order, and settles with it. Any thread runs this, with LOCK
held once the whole is queued.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from .._ir import Halt
from ._node import Node, last_good, resolve


class Access(NamedTuple):
    """What a call does with a variable."""

    position: int  # of the operand that is its value
    is_read: bool  # otherwise it is only updated, and builds on the last good version
    writes: tuple[tuple[int, int], ...]  # how many instructions come before each, and its output


class Parts:
    """Gives `whole` a part for each of its first `count` outputs and each variable it writes."""

    __slots__ = ("halt", "nodes", "results", "updated", "variables", "versions", "writes")

    def __init__(
        self, whole: Node, count: int, variables: Sequence[tuple[Any, Access]] = ()
    ) -> None:
        self.nodes = self.results = list(map(Node.part, repeat(whole, count)))
        self.variables = variables  # until it is queued
        self.versions: Sequence[Any] = ()  # the inputs as queued, held until the caller takes them
        self.writes: Sequence[tuple[Node, Access]] = ()
        self.updated: Sequence[int] = ()
        self.halt: Halt | None = None
        if variables:
            self.writes = [(whole.part(), access) for _, access in variables if access.writes]
            self.updated = [access.position for _, access in variables if not access.is_read]
            self.nodes = self.results + [part for part, _ in self.writes]
        for part, _ in self.writes:
            whole.is_effect = part.is_effect = part.is_update = True
        whole.parts = self

    def output_of(self, part: Node) -> int:
        """Which of the whole's outputs is the value of `part`."""
        written = (access.writes[-1][1] for each, access in self.writes if each is part)
        return self.results.index(part) if part in self.results else next(written)

    def chain(self, whole: Node) -> Iterator[None] | None:
        """Give `whole` the variables' latest versions. The iterator makes its writes the next.

        If done before `whole` is queued, it could come to depend on a write that waits for room.
        """
        for part in self.nodes:
            part.seq = whole.seq
        if self.variables:
            inputs = list(whole.inputs)
            for variable, access in self.variables:
                inputs[access.position] = resolve(variable._source, whole.seq)
            whole.inputs, self.versions = tuple(inputs), inputs
        if not self.writes:
            return None
        written = [variable for variable, access in self.variables if access.writes]
        return map(setattr, written, repeat("_source"), [part for part, _ in self.writes])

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
            part.failure, part.value = failure.cause or failure, whole.value
        for part, access in self.writes:
            made = [halt.outputs[index] for at, index in access.writes if halt and at <= halt.at]
            if len(made) == len(access.writes):
                part.value = made[-1]
            else:
                part.failure = failure
                before = whole.inputs[access.position]
                part.previous = made[-1] if made else last_good(before, whole)
