"""A run of kernels bound to buffers: launched one by one at first, and as a graph if it recurs."""

from array import array
from collections.abc import Sequence
from typing import Any

from .._compiler import Binding
from .._ir import Spec
from . import _driver
from ._kernels import Kernel
from ._streams import Buffer, Stream

_HOT = 3  # uses after which a graph is worth building
_MIN_KERNELS = 4
_MAX_GRAPHS, _MAX_ARENA = 32, 2**24  # for each stream; a graph keeps its arena


class Table:
    def __init__(
        self, specs: list[Spec], reads: int, stages: list[tuple[Kernel, list[Binding]]]
    ) -> None:
        self.kernels = [kernel for kernel, _ in stages]
        # For each buffer, where it goes: the kernel, the word, the offset and whether by value.
        self.uses: list[list[tuple[int, int, int, bool]]] = [[] for _ in specs]
        for at, (kernel, bindings) in enumerate(stages):
            for pointer in kernel.pointers:
                buffer, offset = bindings[pointer.binding]
                use = at, pointer.word, offset + pointer.offset, pointer.is_scalar
                self.uses[buffer].append(use)
        self._runs = 0

    def run(self, stream: Stream, buffers: list[Buffer], arena: Spec | None) -> None:
        self._runs += 1
        graphs = stream.graphs
        replay = graphs.pop(self, None)  # Ctrl-C then leaves no half-updated graph behind
        if replay is None:
            scratch = [stream.allocate(arena)] if arena else []
            launches = self._launches(stream, buffers + scratch)
            small = arena is None or arena.nbytes <= _MAX_ARENA
            if self._runs < _HOT or len(launches) < _MIN_KERNELS or not small:
                for each in launches:
                    _driver.launch(*each, stream.raw)
                return
            replay, self._runs = _Replay(launches, buffers, scratch), 0
            if len(graphs) >= _MAX_GRAPHS:
                graphs.popitem(last=False)
        replay.run(self, buffers, stream)
        graphs[self] = replay

    def _launches(self, stream: Stream, buffers: Sequence[Buffer]) -> list[tuple[Any, int, Any]]:
        words = [array("q", (*kernel.words, 0)) for kernel in self.kernels]
        for index, buffer in enumerate(buffers):
            self.fill(words, index, buffer)
        return [
            (_driver.compiled(kernel.source, stream.gpu.index), kernel.blocks, each)
            for kernel, each in zip(self.kernels, words, strict=True)
        ]

    def fill(self, words: Sequence["array[int]"], index: int, buffer: Buffer) -> None:
        for at, word, offset, is_scalar in self.uses[index]:
            words[at][word] = buffer.address + offset
            if is_scalar:
                words[at][word + 1], words[at][word + 2] = buffer.words


class _Replay:
    """A table's graph. Nothing is copied for it: nodes are pointed at the buffers that changed."""

    def __init__(
        self, launches: list[tuple[Any, int, Any]], buffers: list[Buffer], scratch: list[Buffer]
    ) -> None:
        self._graph, self._scratch = _driver.Graph(launches), scratch
        self._words = [words for _, _, words in launches]
        self._bound = [(buffer.address, buffer.words) for buffer in buffers]

    def run(self, table: Table, buffers: list[Buffer], stream: Stream) -> None:
        stale: set[int] = set()
        for index, buffer in enumerate(buffers):
            if (binding := (buffer.address, buffer.words)) != self._bound[index]:
                self._bound[index] = binding
                table.fill(self._words, index, buffer)
                stale.update(use[0] for use in table.uses[index])
        for at in stale:
            self._graph.update(at)
        self._graph.replay(stream.raw)
