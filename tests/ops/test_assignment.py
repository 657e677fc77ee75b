import operator
import threading
import weakref
from itertools import product

import numpy as np
import pytest

import eagerly as eg
from eagerly._running import _batches
from eagerly.ops._array._elementwise import ADD
from eagerly.ops._core._assigning import free_queue, overwrite_now
from eagerly.ops._core._dispatch import prepare

PROGRAMS = [
    "x[1][2] = -1",
    "x.T[0] = 0",
    "for i in range(3): row = x[i]; row += i",
    "y = x[::-1, 1:]; x[0] = 7",
    "y = x[1]; z = x[:, 2]; y[2] = 50",
    "y = xp.reshape(x, (2, 6)); y[1, ::2] = [7, 8, 9]",
    "y = xp.reshape(x.T, (12,)); y[0] = -1; x[0, 1] = -2",
    "y = xp.reshape(x, (12,), copy=True); y[0] = -1",
    "y = xp.flip(x); y[0, [0, 1]] = -1",
    "y = xp.moveaxis(xp.expand_dims(x, 0), 0, -1); xp.squeeze(y, -1)[y[..., 0] > 5] = 0",
    "y, z, _ = xp.unstack(x); y += z; z *= y",
    "y = xp.broadcast_to(x[0], (2, 4)); x[0, 0] = 9",
    "x[0, 0], x[0, 1] = x[0, 1], x[0, 0]",
    "x[0], x[1] = x[1], x[0]",
    "y = x[0, 0]; z = x[0, 0, ...]; x[0, 0] = 9",
    "y = x[[0]]; y[0] = -1",
    "x[1:] = x[:-1]",
    "x[:, ::-1] = x",
    "x[:3, :3] += x[:3, :3].T",
    "x[[2, 1, 0]] = x",
    "x[[0, 0]] += 1",
    "x[x > 3] *= 2",
    "x[1] += x[0]; x[1][1:] -= 1; x[2, 2] /= 4",
    "y = x[1]; x += 1; y *= 2",
    "x[0] = xp.asarray([[1, 2, 3, 4]])",
    "x[...] = x[0]",
    "y = x.T * 2; z = xp.reshape(y.T, (12,)); y[...] = 1; z[1] = 5",
    "y = xp.astype(x, xp.int8); y[0] = 2.9; y[1] = x[1] / 2; y[2, 0] = True",
    "y = x * 1j; xp.real(y)[0] = 5; xp.imag(y[1])[::2] += 1",
    "y = x * 1j; z = xp.reshape(xp.real(y.T), -1); z[1] = 5; xp.reshape(xp.imag(y), -1)[1] = 7",
    "y = x.view('i8'); y[0] += 1; z = x[1:].view('u1'); z[0, 7] = 0; x[2] = 1",
    "y = x.view(complex); y[0] = 1j; y.imag[1] += 2; z = y.T; x[2] = 5",
    "y = x * 1j; z = y[::-2].view(float); z[:, ::3] = 7; z.T[1] -= 1; x.view()[0] = 3",
    "y = x.view('u1').reshape(-1); z = y[3:19].view('i4'); z[1] = -1; z = z + 1",
    "y = x[x > 5].view('i8'); y[0] = 1; z = (x * 1j)[x > 5].imag; z[1] = 2",
    "y = x[x > 5]; z = y[1:]; z[0] = -1",
    "y = xp.asarray(1.0); z = y[None]; y[()] = 2; z += 1",
    "x += x; x -= x[0]; x[1:] *= x[:-1]; x[:1] += x[:1]",
    "y = xp.astype(x, xp.float32); y /= x + 7; y[1:] *= x[1:] / 3; y.T[1] -= 0.1",
    "y = x.T * 2; y += xp.ones((4, 3)); z = y[::-1]; z %= 5",
    "y = x * 1j; y += x; y[1:] -= 2j; y[0] *= 1 + 1j; z = xp.imag(y); z /= 3",
]


@pytest.mark.parametrize("how", ["sync", "idle", "gated"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_writes_and_views_behave_as_in_numpy(program, how, gate):
    theirs = {"xp": np, "x": np.arange(12.0).reshape(3, 4)}
    with eg.Executor(mode="sync" if how == "sync" else "async"):
        ours = {"xp": eg, "x": eg.asarray(theirs["x"])}
        shut = gate() if how == "gated" else None
        try:
            exec(program, ours)
        finally:
            if shut:
                shut.open()
        exec(program, theirs)
        for name in theirs.keys() & set("xyz"):
            np.testing.assert_array_equal(ours[name].numpy(), theirs[name], strict=True)


@pytest.mark.parametrize("size", [3, 300_000])
def test_queued_ops_and_arrays_handed_out_keep_the_old_value(size, gate):
    x = eg.ones(size)
    whole, part = x.numpy(), x[:2].numpy()
    x[0] = 2
    x.numpy()
    with eg.Executor() as other:
        shut = gate(other)
        total, tail = eg.sum(x), eg.sum(x[1:])
        with eg.Executor(mode="sync"):
            x[1] = 100
        shut.open()
    assert (whole[0], part[0], total.numpy(), tail.numpy()) == (1, 1, size + 1, size - 1)


def test_a_view_that_was_read_does_not_change_what_it_gave():
    x = eg.asarray(np.ones(4))
    part = x[:2].numpy()
    x[0] = 2
    assert part.tolist() == [1, 1]


def test_borrowed_memory_is_never_written():
    a = np.arange(24.0).reshape(4, 6)
    x = eg.asarray(a[::-1, ::2], copy=False)
    row = x[0]
    row[0] = -1
    assert x.numpy()[0].tolist() == [-1, 20, 22]
    assert a.min() == 0


LOOPS = [
    "x[i, i] = i",
    "x[i][i] = i",
    "x.T[i] = i",
    "x[i] += 1",
    "x[i] = x[i - 1]",
    "row = x[i]; row *= 2",
    "x[:100] += 1",
    "kept = x[i, 0]; x[0, i] = kept",
]
LARGE_LOOPS = ["x[1:] += 1", "x.T[::-1] -= y", "x[1:] *= y[1:]"]


@pytest.mark.parametrize("how", ["sync", "idle", "gated"])
@pytest.mark.parametrize(
    ("body", "side"), [*product(LOOPS, [300, 1000]), *product(LARGE_LOOPS, [500])]
)
def test_a_loop_of_writes_does_not_copy_the_array(body, side, how, gate):
    with eg.Executor(mode="sync" if how == "sync" else "async", in_flight_bytes=None):
        x = eg.asarray(np.ones((side, side)))
        buffer = weakref.ref(x._source)
        shut = gate() if how == "gated" else None
        try:
            exec(f"for i in range(8): {body}", {"x": x, "y": eg.asarray(np.ones(x.shape))})
        finally:
            if shut:
                shut.open()
        assert x.numpy().base is buffer()


@pytest.mark.parametrize(("mode", "size"), [("async", 100), ("sync", 100), ("sync", 500_000)])
def test_an_operator_works_in_place_on_its_caller_unless_the_buffer_is_seen(mode, size):
    with eg.Executor(mode=mode):
        x = eg.asarray(np.ones(size))
        buffer, tail = weakref.ref(x._source), x[1:]
        x += 1
        x *= eg.asarray(np.full(size, 2, np.int8))
        seen = x.numpy()
        assert seen.base is buffer()
        x -= 1
        assert (seen[1], x.numpy()[1], tail.numpy()[0]) == (4, 3, 3)


def test_a_thread_that_reads_during_a_write_in_place_gets_a_value_that_stays():
    x, seen = eg.asarray(np.zeros(4)), []
    reader = threading.Thread(target=lambda: seen.append(x.numpy()))

    def write(array):
        reader.start()
        reader.join(0.01)
        assert not seen
        array += 1
        return array

    call = prepare(ADD, (x, 1), {})[0]
    assert overwrite_now(free_queue(), call, x, write)
    reader.join()
    x += 1
    assert seen[0].tolist() == [1] * 4


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_queued_operator_that_is_computed_twice_counts_once(is_seen, gate, monkeypatch):
    def twice(node, threads):
        node.value, _ = compute(node, threads)
        return compute(node, threads)

    compute = _batches._compute_alone
    monkeypatch.setattr(_batches, "_compute_alone", twice)
    x = eg.asarray(np.zeros(4))
    seen = x.numpy() if is_seen else np.zeros(4)
    shut = gate()
    x[3:] += 1
    shut.open()
    assert x.tolist() == [0, 0, 0, 1]
    assert not seen.any()


def test_an_operator_on_a_view_whose_operand_failed_leaves_the_last_good_value():
    x = eg.zeros(6)
    x[1:] += 1
    x[:2] += eg.take(x, [0, 9])
    x[1:] += 1
    with pytest.raises(IndexError):
        x.numpy()
    assert x.tolist() == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_failed_write_raises_until_delivery_and_leaves_the_last_good_value(size):
    x = eg.zeros(size)
    before = x[:2]
    x[0] = 1
    x[[1, size]] = 2
    x[2] = 3
    after = x[:2]
    with pytest.raises(IndexError):
        x.numpy()
    assert x.numpy()[:3].tolist() == [1, 0, 0]
    assert before.numpy().tolist() == after.numpy().tolist() == [1, 0]
    after[1] = 4
    assert x.numpy()[:3].tolist() == [1, 4, 0]


def test_a_view_through_which_a_failure_was_read_recovers():
    x = eg.zeros(3)
    view = x[1:]
    view[[5]] = 1
    with pytest.raises(IndexError):
        view.numpy()
    assert view.numpy().tolist() == [0, 0]


def test_a_value_that_does_not_fit_a_mask_fails_late_and_writes_nothing():
    x = eg.arange(4)
    x[x > 0] = [7, 8]
    with pytest.raises(ValueError, match="2 input values"):
        eg.sync()
    assert x.numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        (0, [1, 2, 3], ValueError),
        ((0, 0), [1], ValueError),
        (0, 300, OverflowError),
        (0, float("nan"), ValueError),
        (0, 1j, TypeError),
        (0, np.ones(2, complex), TypeError),
    ],
)
def test_a_value_that_does_not_fit_raises_at_the_call(key, value, error, gate):
    x = eg.zeros((2, 2), dtype=eg.uint8)
    shut = gate()
    with pytest.raises(error):
        x[key] = value
    shut.open()
    assert not x.numpy().any()


def test_an_element_is_converted_and_checked_as_in_any_write():
    x = eg.asarray(np.zeros((2, 2), np.uint8))
    seen = x[1, 1]
    x[0, 0], x[0, -1], x[1, 1] = 2.9, True, eg.asarray(7, dtype=eg.uint8)
    for value, error in (300, OverflowError), (1j, TypeError), (float("nan"), ValueError):
        with pytest.raises(error):
            x[1, 0] = value
    with pytest.raises(IndexError):
        x[2, 0] = 1
    assert (x.tolist(), seen.item()) == ([[2, 1], [0, 7]], 0)


def test_a_broadcast_and_its_views_are_read_only():
    wide = eg.broadcast_to(eg.zeros(3), (2, 3))
    for target in (wide, wide[0]):
        with pytest.raises(ValueError, match="read-only"):
            target[0] = 1


@pytest.mark.parametrize("queued", [False, True])
def test_a_0d_integer_tensor_indexes_as_an_integer_does(gate, queued):
    def program(xp):
        x, order = xp.reshape(xp.arange(24.0), (2, 3, 4)), xp.asarray([2, 0, 1])
        position = xp.argmin(order)
        plane, column, element = x[position], x.T[position, 1:], x[position, 0, position]
        position += 1
        for k in order:
            plane[k][k] = -1
            x[0, k] += 10
        plane.T[order[0]][1:] *= 2
        column[...] = column[::-1]
        x[1, 0] = 7
        repr(plane)
        return x, plane, column, element

    shut = gate() if queued else None
    results = program(eg)
    if shut:
        shut.open()
    assert [x.tolist() for x in results] == [x.tolist() for x in program(np)]


def test_a_failed_op_that_updates_nothing_lets_go_of_its_operand():
    x = eg.asarray(np.ones(1000))
    memory = weakref.ref(x.numpy().base)
    failed = eg.take(x, eg.asarray([5000]))
    del x
    with pytest.raises(IndexError):
        failed.numpy()
    assert memory() is None


@pytest.mark.parametrize("writes_again", [False, True])
def test_a_view_pending_behind_a_failed_write_works_after_delivery(gate, writes_again):
    x, other = eg.zeros(4), eg.Executor()
    shut = gate(other)
    x[eg.asarray([9])] = 1
    with other.scope():
        if writes_again:
            x[0] = 3
        view = x[:2]
    with pytest.raises(IndexError):
        eg.sync()
    with other.scope():
        later = view + 1
    shut.open()
    assert later.tolist() == [1, 1]


def test_a_result_that_cannot_be_stored_leaves_no_late_error():
    x, exponents = eg.asarray([1, 2], dtype=eg.uint8), eg.asarray([-1, 2])
    with pytest.raises(TypeError, match="cannot be stored"):
        x **= exponents
    with pytest.raises(ValueError, match="does not fit"):
        np.power(eg.stack([exponents] * 2), exponents, out=exponents)
    with pytest.raises(ValueError, match="read-only"):
        operator.ipow(eg.broadcast_to(exponents, (2, 2)), exponents)
    with np.errstate(all="raise"), pytest.raises(TypeError, match="cannot be stored"):
        x /= 0
    eg.sync()
