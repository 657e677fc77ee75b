"""Choosing a batch from the head of a queue, and computing it. The queue's runner runs this."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain, count, islice
from operator import attrgetter
from traceback import clear_frames
from typing import Any

import numpy as np

from .. import cpu
from .._base import count_references, forget_copies, is_interrupt, may_overwrite, own, quiet
from .._compiler import MIN_DONATED_BYTES
from .._devices import run_on
from .._ir import Call, Halt, Kind, Program, Spec, holds_devices, serving
from .._queues import Ambient, Event, Failure, Node, Queue, ambient, logger, looping_node

# A batch cannot be cancelled and settles only at its end. Cutting before a product loses no
# fusion, so that is done early; cutting an elementwise run sends its values through memory.
_CUT_FOR_WAITER_NS = 300_000
_CUT_NS = 100e6
_CUT_ELEMENTWISE_NS = 1e9
MAX_NODES = 1024  # bounds the size of a cached plan

_call_of, _inputs_of = attrgetter("call"), attrgetter("inputs")


def choose(queue: Queue, until: Event | None) -> tuple[list[Node], float]:
    """The head, whose inputs are ready, and what may run with it; and their cost. Needs LOCK."""
    nodes = iter(queue.nodes)
    head = next(nodes)
    assert head.call is not None
    batch, cost = [head], head.call.cost
    if not head.call.batchable or head.errstate is not None or head.seq <= queue.run_alone_until:
        return batch, cost
    site, timed = head.call.device, not head.call.nonblocking
    barrier = queue.barriers[0][0] if queue.barriers else None
    awaited = head is until or bool(head.waiters)
    for node in islice(nodes, MAX_NODES - 1):
        call = node.call
        if call is None or not call.batchable or call.device is not site:
            break
        if node.errstate is not None or node.failure is not None:
            break
        if node.is_effect and (queue.accounts or node.skipped_by):
            break  # it may have to be skipped, which is decided at the head
        if barrier is not None and node.seq > barrier:
            break
        if (
            timed
            and cost > (_CUT_FOR_WAITER_NS if awaited else _CUT_NS)
            and (call.op.kind is Kind.PRODUCT or cost > _CUT_ELEMENTWISE_NS)
        ):
            break
        for source in node.inputs:
            if type(source) is Node and (source.done or source.queue is not queue):
                if not _take_inputs(node):
                    return batch, cost
                break
        batch.append(node)
        cost += call.cost
        if node is until or node.waiters:
            awaited = True
    return batch, cost


def _take_inputs(node: Node) -> bool:
    """Replace finished inputs by their values; say whether the rest will be in the same batch."""
    node.resolve_inputs()
    return not any(
        type(source) is Node and (source.done or source.queue is not node.queue)
        for source in node.inputs
    )


def compute(queue: Queue, batch: list[Node], threads: int) -> None:
    """Give nodes their outcomes and advance `queue.finished`. If interrupted, it can be redone."""
    call, context = batch[0].call, quiet()
    assert call is not None
    if call.off_host:
        context.run(serving.set, queue)
    if call.op.user_code:  # so that a wait in it that could never end is refused
        context.run(ambient.set, Ambient(node=batch[0]))
    if call.loops:
        context.run(looping_node.set, batch[0])
    if len(batch) > 1:
        program, inputs, donated = _program_of(batch)
        try:
            if call.device is None:
                values, on_engine = context.run(cpu.run, program, inputs, threads, donated)
            else:
                values, on_engine = context.run(run_on, call.device, program, inputs), 0
        except BaseException as error:  # going node by node finds the one to blame
            if is_interrupt(error) and (call.nonblocking or not call.off_host):
                raise
            if queue.finished >= batch[-1].seq:
                raise  # its inputs have been overwritten, so it must not run again
            if call.off_host:
                queue.run_alone_until = batch[-1].seq
            elif not isinstance(error, MemoryError):
                logger.exception("a batch could not be run as one")
        else:
            _hand_out(batch, program, values)
            _finish(queue, batch[-1], len(batch), on_engine)
            return
    node, on_engine = batch[0], 0
    try:
        node.value, on_engine = context.run(_compute_alone, node, threads)
    except BaseException as error:
        foreign = call.op.user_code or (
            call.off_host and not call.nonblocking
        )  # code that is not ours
        if (not foreign and is_interrupt(error)) or queue.finished >= node.seq:
            raise
        if isinstance(error, Halt) and node.parts is not None and node.failure is None:
            node.parts.halt = error
        cause = error.error if isinstance(error, Halt) else error
        if not foreign:
            cause.__traceback__ = None  # only our own frames, which would pin the operands
        elif call.off_host and not queue.synchronous:
            clear_frames(cause.__traceback__)  # their locals would pin the device's memory
        node.failure = node.failure or Failure.raised(cause, node)  # it may have been cancelled
        del cause
    _finish(queue, node, 1, on_engine)


def _hand_out(batch: list[Node], program: Program, values: list[Any]) -> Callable[[], None]:
    """Give nodes their values. They count only once the function that this returns is called."""
    for slot, value in zip(program.outputs, values, strict=True):
        batch[slot].value = value
    return partial(setattr, batch[0].queue, "finished", batch[-1].seq)


def _hand_out_alone(node: Node, values: list[Any]) -> Callable[[], None]:
    assert node.call is not None
    node.value = tuple(values) if node.call.output.parts else values[0]
    return partial(setattr, node.queue, "finished", node.seq)


def _finish(queue: Queue, last: Node, size: int, on_engine: int) -> None:
    queue.finished = queue.started = last.seq
    queue.batches += 1
    queue.engine += on_engine
    queue.plain += size - on_engine


def _program_of(batch: list[Node]) -> tuple[Program, list[Any], cpu.DonatedInputs | None]:
    """The batch as a program whose outputs are the values that something outside it holds."""
    # C does the looping here, which halves what this costs each node.
    holders = count_references(batch)
    sources = list(chain.from_iterable(map(_inputs_of, batch)))
    slot_of = defaultdict(count(-1, -1).__next__, zip(map(id, batch), count()))
    slots = tuple(map(slot_of.__getitem__, map(id, sources)))
    at = 0
    inputs = [sources[at := slots.index(~each, at)] for each in range(len(slot_of) - len(batch))]
    program, large = _program(tuple(map(_call_of, batch)), slots, tuple(holders))
    if not large:
        return program, inputs, None
    del sources
    holders = count_references(inputs)
    unseen = {slot for slot, uses in large if holders[~slot] == uses}
    donated = cpu.DonatedInputs(unseen, partial(_hand_out, batch, program)) if unseen else None
    return program, inputs, donated


@holds_devices
@lru_cache(maxsize=128)
def _program(
    calls: tuple[Call, ...], slots: tuple[int, ...], holders: tuple[int, ...]
) -> tuple[Program, list[tuple[int, int]]]:
    """The program, and how often it reads each input that is worth overwriting."""
    remaining, uses = iter(slots), Counter(slots)
    instructions = tuple([(call, tuple(islice(remaining, len(call.inputs)))) for call in calls])
    specs: dict[int, Spec] = {}
    for slot, spec in zip(slots, chain.from_iterable(call.inputs for call in calls), strict=True):
        if slot < 0:
            specs.setdefault(slot, spec)
    outputs = [at for at, held in enumerate(holders) if held - uses[at] > 1]  # the queue holds one
    large = [(slot, uses[slot]) for slot, spec in specs.items() if spec.nbytes >= MIN_DONATED_BYTES]
    return Program(tuple(specs.values()), instructions, tuple(outputs)), large


def _compute_alone(node: Node, threads: int) -> tuple[Any, int]:
    call = node.call
    assert call is not None
    if node.errstate is not None:
        with np.errstate(**node.errstate):
            return call.run(*node.inputs), 0
    if call.off_host:
        return call.run(*node.inputs), 0
    if call.op.overwrite is not None and call.overwrites and only_reader(node):
        forget_copies(node.inputs[0])
        with own.lock:  # or a forked child could get half of the write
            return call.op.overwrite(*node.inputs, **call.attrs), 0
    donated = None
    is_large = call.output.nbytes >= MIN_DONATED_BYTES
    if is_large and (call.batchable or call.body is not None) and not call.loops:
        holders = count_references(node.inputs)
        if 0 in holders:
            unseen = {~at for at, held in enumerate(holders) if not held}
            donated = cpu.DonatedInputs(
                unseen, partial(_hand_out_alone, node), _writable_inputs(node, unseen)
            )
    return cpu.run_call(call, node.inputs, threads, donated)


def _writable_inputs(node: Node, unseen: set[int]) -> set[int]:
    """The inputs that a body's assignments may write to. Signals would make it run twice."""
    call = node.call
    assert call is not None
    if not call.targets or threading.current_thread() is threading.main_thread():
        return set()
    assert call.body is not None
    writable = unseen & call.targets.keys()
    # After a failure a variable has its last write, or else its old value, which must be intact.
    for _, access in node.parts.writes if node.parts else ():
        if call.body.program.outputs[access.writes[0][1]] != call.targets.get(~access.position):
            writable.discard(~access.position)
    return writable


def only_reader(node: Node) -> bool:
    """Whether nothing but `node` can see the memory of its first operand."""
    return may_overwrite(node.inputs)
