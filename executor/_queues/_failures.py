"""Undelivered failures: in which clients each has yet to be raised, and what is skipped meanwhile.

Any thread runs this, with LOCK held, except for `report`.
"""

import bisect
import logging
import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import itemgetter
from weakref import WeakKeyDictionary

import attrs

from .._base import LOCK, AbortedError, CancelledError, Status, add_note
from ._clients import Client
from ._node import Node, now, resolve
from ._queue import Queue, active

logger = logging.getLogger("eagerly")

MAX_OPEN = 4096
"""Past this many undelivered failures in the process, the oldest are logged and dropped."""

DEFAULT_GRACE = 1024
"""With no in-flight limit, a submit raises an undelivered failure after this many more nodes."""

_MAX_NOTES = 20


class Failure:
    """An exception on its way to clients. Dependents share the failure of their input."""

    def __init__(self, exception: BaseException, node: Node, cause: "Failure | None" = None):
        self.exception = exception
        self.traceback = exception.__traceback__
        self.op, self.origin, self.where = node.name, node.origin, str(node)
        self.seq = node.seq
        self.superseded_on: Queue | None = None  # while it waits there to be read or logged
        self.superseded_for: dict[Client, int] = {}  # the seq of each one's failed node
        self.cause = cause  # for a skipped node, the failure that skipped it
        self.accounts: list[Account] = []
        self.delivered: WeakKeyDictionary[Client, int] = WeakKeyDictionary()
        self.seen_at = math.inf  # when it was first raised in anyone
        self.closed_at = math.inf  # when it came to count as delivered to everyone
        self.superseded_at = math.inf  # see `_catch`
        self.owed = True
        self.skipped = 0

    @classmethod
    def raised(cls, exception: BaseException, node: Node) -> "Failure":
        add_note(exception, f"in {node}")
        return cls(exception, node)

    @classmethod
    def cancelled(cls, node: Node, reason: str = "was cancelled") -> "Failure":
        return cls.unowed(CancelledError(f"{node}, {reason}"), node)

    @classmethod
    def unowed(cls, exception: BaseException, node: Node) -> "Failure":
        """An outcome that handles raise, but that is in nobody's status."""
        failure = cls(exception, node)
        failure.owed, failure.closed_at = False, now()
        return failure

    @classmethod
    def aborted(cls, node: Node, cause: "Failure") -> "Failure":
        error = AbortedError(f"{node}, was skipped after the failure of {cause.where}")
        error.__cause__ = cause.exception
        return cls(error, node, cause)

    @property
    def status(self) -> Status:
        return Status.of(self.exception, self.op, self.origin)

    @property
    def seen(self) -> bool:
        return self.seen_at < math.inf

    def delivery_time(self, node: Node) -> float:
        """When it was delivered as far as `node`'s client and executor are concerned."""
        if self.cause is not None:
            return self.cause.delivery_time(node)
        if node.queue.on_error == "continue":
            return min(self.closed_at, self.seen_at, self.superseded_at)
        return min(self.closed_at, self.delivered.get(node.client, math.inf))

    def to_raise(self) -> BaseException:
        # Starting from the first traceback keeps repeated reads from growing it.
        return self.exception.with_traceback(self.traceback)


class Account:
    """One client's undelivered failures on one executor."""

    def __init__(self, node: Node) -> None:
        self.queue, self.client = node.queue, node.client
        self.failures: dict[Failure, int] = {}  # to the failing node's seq, oldest first
        # The seqs of the client's latest nodes here. Counting nodes, from the failing one on,
        # lets a submit raise at a place that timing cannot move.
        self.latest: deque[int] = deque(maxlen=self.queue.limit or DEFAULT_GRACE)
        if self.queue.on_error == "abort":
            later = [
                n.seq for n in self.queue.nodes if n.client is node.client and n.seq > node.seq
            ]
            self.latest.extend([node.seq, *later])

    @property
    def first(self) -> Failure:
        return next(iter(self.failures))

    @property
    def overdue(self) -> bool:
        """Whether a full queue's worth of nodes has been submitted since the first failure."""
        full = len(self.latest) == self.latest.maxlen
        return full and self.latest[0] >= self.failures[self.first]


_open: dict[Failure, None] = {}
overflow: list[Failure] = []
last_delivery = 0  # `is_undone` is false of every update that was submitted after this time
_when = itemgetter(1)
_NOBODY = Client(logger)  # delivering to it clears only the accounts that accept any reader


def record(node: Node) -> None:
    """Enter a failed node in its client's status. Doing so twice changes nothing."""
    failure, client, queue = node.failure, node.client, node.queue
    assert failure is not None
    if not failure.owed:
        return
    delivered_at = failure.delivery_time(node)
    if delivered_at < node.seq and (node.is_effect or node.is_update):
        # The client used a value known to be bad. Without a new failure, the write would be lost.
        node.failure = failure = Failure(failure.to_raise(), node)
    elif delivered_at < math.inf:
        failure = failure.cause or failure
        _skip_effects(queue, client, failure, node.seq, delivered_at)
        when = failure.delivered.get(client, 0)
        if node.seq < when and _caught_after(client, node.seq) is None:
            _catch(client, node.seq, when)
        return
    failure = failure.cause or failure
    account = queue.accounts.get(client) or Account(node)
    if account not in failure.accounts:
        failure.accounts.append(account)
    account.failures.setdefault(failure, node.seq)
    queue.accounts[client] = client.accounts[queue] = account
    queue.refresh()
    _open[failure] = None
    if client.catches:
        _supersede(failure, client)
    if len(_open) > MAX_OPEN:
        _evict()


@attrs.frozen(eq=False)
class _Inherited:
    """The `value` of a node that several failures have led to. A read of it delivers them all."""

    failures: list[Failure]
    upstream: list["_Inherited"]


def inherit_failure(node: Node, failed: Sequence[Node]) -> None:
    """Fail `node` as plain code would have: with the earliest failure among its inputs."""
    failures = [source.value_failure for source in failed]
    upstream = [source.value for source in failed if type(source.value) is _Inherited]
    if len(set(failures)) > 1 or len(upstream) > 1:
        upstream = [_Inherited(failures, upstream)]
    node.value = upstream[0] if upstream else None
    node.failure = min(failures, key=lambda failure: (failure.cause or failure).seq)


def deliver_read(node: Node, client: Client) -> None:
    """`deliver` for a read of a failed node. The other failures that led to it become notes."""
    failures = {node.value_failure: None}
    pending, seen = [node.value] if type(node.value) is _Inherited else [], set[_Inherited]()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            failures |= {x: None for x in each.failures if x.accounts and x.cause is None}
            pending += each.upstream
    first, *rest = failures
    add_notes(first.exception, [*rest, *_deliver([first, *rest], client)])


def _caught_after(client: Client, seq: float) -> int | None:
    """When `client` caught the failure of a node before `seq`, if that was later than `seq`."""
    catches = client.catches
    later = (catches[at] for at in range(bisect.bisect(catches, seq, key=_when), len(catches)))
    return next((when for since, when in later if since < seq), None)


def _catch(client: Client, since: int, when: int) -> list[Failure]:
    """Note that `client` got, at `when`, the failure of its node `since`.

    Had that been raised at the call, nothing between the two would have been submitted. So the
    failures of those nodes, whenever they happen, must not skip later effects or be raised by a
    sync. Gives the ones that have happened and that no other client will get.
    """
    bisect.insort(client.catches, (since, when), key=_when)
    later = {
        failure: None
        for account in tuple(client.accounts.values())
        if account.queue.on_error == "abort"
        for failure, _ in takewhile(
            lambda each: each[1] > since, reversed(account.failures.items())
        )
    }
    superseded = [failure for failure in reversed(later) if _supersede(failure, client)]
    if len(client.catches) > client.max_catches:
        _forget_catches(client)
    return superseded


def _supersede(failure: Failure, client: Client) -> bool:
    """Count `failure` as delivered, if `_catch` covers it. Says if nobody else is owed it."""
    seqs = {a: a.failures.get(failure, 0) for a in failure.accounts if a.client is client}
    first = min(seqs, key=seqs.__getitem__, default=None)
    if first is None or first.queue.on_error != "abort":  # else someone is expected to read it
        return False
    if (when := _caught_after(client, seqs[first])) is None:
        return False
    failure.superseded_at = min(failure.superseded_at, when)
    failure.delivered.setdefault(client, when)
    failure.superseded_for[client] = seqs[first]
    for account in seqs:
        _remove_from_account(failure, account, when)
    if failure.accounts or failure.seen:
        _close_if_settled(failure)
        return False
    failure.superseded_on = first.queue
    failure.superseded_on.superseded[failure] = None
    return True


def _forget_catches(client: Client) -> None:
    """Drop the catches that can no longer supersede the failure of a pending node."""
    pending = [node for queue in active for node in queue.nodes]
    needed = {_caught_after(client, node.seq) for node in pending if node.client is client}
    client.catches = [each for each in client.catches if _when(each) in needed]
    client.max_catches = 16 + 2 * len(client.catches) + len(pending) // 8


def _evict() -> None:
    def holds_back_effects(failure: Failure) -> bool:
        return any(
            a.queue.on_error == "abort" and a.first is failure and not a.client.ended
            for a in failure.accounts
        )

    victim = next((failure for failure in _open if not holds_back_effects(failure)), None)
    if victim is not None:
        if not victim.seen:
            overflow.append(victim)
        deliver(victim, None)


def is_undone(update: Node) -> bool:
    """Whether a pending update is bound to fail, by a failure that has since been delivered."""
    nodes, seen = [update], {update}
    while nodes:
        node = nodes.pop()
        failure = node.failure or (node.whole or node).skipped_by
        if failure is not None and update.seq < failure.delivery_time(update) < math.inf:
            return True
        node = node.whole or node
        for at, source in enumerate(() if node.done else node.inputs):
            source = resolve(source, node.seq)
            if type(source) is Node and source not in seen and at not in node.updated:
                seen.add(source)
                nodes.append(source)
    return False


def skip(node: Node) -> Failure | None:
    """The outcome of an effect that has reached the head of its queue, if it must not run."""
    account = node.queue.accounts.get(node.client)
    if node.skipped_by is None and account is not None and node.queue.on_error == "abort":
        node.skipped_by = account.first
        node.skipped_by.skipped += 1
    return node.skipped_by and Failure.aborted(node, node.skipped_by)


def _skip_effects(queue: Queue, client: Client, by: Failure, after: int, before: float) -> None:
    account = queue.accounts.get(client)
    # An older failure that is still open will skip them all, and be named as the cause.
    if queue.on_error == "abort" and (account is None or account.first is by):
        for node in queue.nodes:
            if node.seq > before:
                break
            mine = node.is_effect and node.client is client and node.skipped_by is None
            if mine and node.seq > after:
                node.skipped_by = by
                by.skipped += 1


def deliver(failure: Failure, client: Client | None) -> None:
    """Note that `failure` is being raised in `client`, or, with None, that everyone has had it."""
    add_notes(failure.exception, _deliver([failure], client))


def _deliver(failures: Sequence[Failure], client: Client | None) -> list[Failure]:
    """`deliver` each. Gives the failures that this supersedes, which the caller puts in notes."""
    global last_delivery
    when = last_delivery = now()
    catchers: dict[Client, int] = {}
    for failure in failures:
        if client is not None and (since := failure.superseded_for.pop(client, 0)):
            catchers[client] = min(since, catchers.get(client, when))
        failure.seen_at = min(failure.seen_at, when)
        if client is None:
            failure.closed_at = min(failure.closed_at, when)
        else:
            failure.delivered.setdefault(client, when)
        for account in tuple(failure.accounts):
            owner, aborts = account.client, account.queue.on_error == "abort"
            if client in (None, owner) or owner.ended or not aborts:
                if aborts:
                    failure.delivered.setdefault(owner, when)
                if client is owner or (client is not None and aborts):
                    since = account.failures.get(failure, when)
                    catchers[owner] = min(since, catchers.get(owner, since))
                _remove_from_account(failure, account, when)
        _close_if_settled(failure)
        if failure.skipped:
            effects = "effect was" if failure.skipped == 1 else "effects were"
            add_note(failure.exception, f"{failure.skipped} later {effects} skipped because of it")
            failure.skipped = 0
    return [each for owner, since in catchers.items() for each in _catch(owner, since, when)]


def _close_if_settled(failure: Failure) -> None:
    if not failure.accounts:
        _open.pop(failure, None)
    if failure.superseded_on is not None:
        failure.superseded_on.superseded.pop(failure, None)
        failure.superseded_on = None


def _remove_from_account(failure: Failure, account: Account, when: int) -> None:
    queue, client = account.queue, account.client
    _skip_effects(queue, client, failure, account.failures.get(failure, when), when)
    if account.failures.keys() <= {failure} and queue.accounts.get(client) is account:
        client.accounts.pop(queue, None)
        del queue.accounts[client]
        queue.refresh()
    account.failures.pop(failure, None)
    failure.accounts.remove(account)


def collect(queue: Queue, client: Client, through: float, closing: bool = False) -> list[Failure]:
    """Deliver what a sync owes `client`: its own failures, then those that nobody else will see.

    Superseded failures that nobody has read are left for `report`.
    """
    own: list[Failure] = []
    unclaimed: list[Failure] = []
    for account in queue.accounts.values():
        if account.client is client or closing or account.client.ended:
            due = [failure for failure, seq in account.failures.items() if seq <= through]
            (own if account.client is client else unclaimed).extend(due)
    owed = list(dict.fromkeys(own + [failure for failure in unclaimed if not failure.seen]))
    if owed:
        owed += _deliver(owed, client)
    if unclaimed:
        _deliver(unclaimed, _NOBODY)
    for failure in tuple(queue.superseded):
        overflow.append(failure)
        deliver(failure, _NOBODY)
    return owed


def clear(queue: Queue, client: Client) -> None:
    """Deliver all of `client`'s own failures on `queue`."""
    if (account := queue.accounts.get(client)) is not None:
        _deliver(tuple(account.failures), client)


def as_one(failures: Sequence[Failure]) -> BaseException:
    """The first failure's exception, carrying the others as notes."""
    add_notes(failures[0].exception, failures[1:])
    return failures[0].to_raise()


def add_notes(exception: BaseException, failures: Iterable[Failure]) -> None:
    others = [failure for failure in failures if failure.exception is not exception]
    for failure in others[:_MAX_NOTES]:
        add_note(exception, f"also failed: {failure.where}: {failure.exception!r}")
    if len(others) > _MAX_NOTES:
        add_note(exception, f"and {len(others) - _MAX_NOTES} more nodes failed")


def report(everything: bool = False) -> None:
    """Log the failures in `overflow` or, at exit, all unseen ones. Call it without LOCK."""
    if not (overflow or everything):
        return
    with LOCK:
        unseen, overflow[:] = overflow[:], []
        for failure in tuple(_open) if everything else ():
            if not failure.seen:
                unseen.append(failure)
            deliver(failure, None)
    log(unseen)


def log(failures: Iterable[Failure]) -> None:
    for failure in failures:
        logger.error("a node failed and nobody saw it", exc_info=failure.to_raise())


def forget_all() -> None:
    """In a forked child: the parent's failures are the parent's to report."""
    overflow.clear()
    for failure in tuple(_open):
        deliver(failure, None)
