import threading

import numba
import numpy as np
import pytest
import scipy.special

import eagerly as eg
from eagerly._ir._op import Kind, registry


def test_by_default_the_result_is_like_the_operands(gate):
    @eg.define_op
    def blend(x, y, *, weight=0.5):
        """Mix two arrays."""
        return weight * x + (1 - weight) * y

    shut = gate()
    result = blend(eg.ones((2, 1)), [3, 5], weight=0.25)
    assert (result.shape, result.dtype, result.done()) == ((2, 2), eg.float64, False)
    shut.open()
    assert result.tolist() == [[2.5, 4]] * 2
    assert (blend.__doc__, blend.op) == ("Mix two arrays.", registry["blend"])


def test_a_rule_declares_several_results_and_lengths_that_depend_on_data():
    @eg.define_op(rule=lambda x: [((None,), x.dtype), ((), int)])
    def positives(x):
        return x[x > 0], np.sum(x > 0)

    values, count = positives([1.0, -2, 3])
    assert ((values * 2).tolist(), count.item(), values.shape) == ([2, 6], 2, (2,))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[1:], ValueError, r"broken gave shape \(2,\), but \(3,\) was declared"),
        (lambda x: x > 0, TypeError, "broken gave dtype bool, but float64 was declared"),
        (lambda x: None, TypeError, "returned None"),
        (lambda x: (x, x), ValueError, "broken gave shape"),
        (lambda x: np.ma.array(x), TypeError, "masked"),
        (lambda x: np.add(x, 1, out=x), ValueError, "read-only"),
    ],
)
def test_a_result_that_breaks_the_rule_fails_the_node(function, error, message):
    result = eg.define_op(function, name="broken")(eg.ones(3))
    with pytest.raises(error, match=message):
        result.numpy()
    assert (result.status.op, result.status.origin.filename) == ("broken", __file__)


def test_mistakes_raise_at_the_call():
    op = eg.define_op(lambda x, *, k=1: x, name="picky")
    with pytest.raises(TypeError, match="picky: too many"):
        op(1, 2)
    with pytest.raises(TypeError, match="'scale'"):
        op(1, scale=2)
    with pytest.raises(TypeError, match="pass arrays by position"):
        op(1, k=np.ones(2))
    for declaration in (None, (3,), ((-1,), float), ((2,), str), []):
        with pytest.raises(TypeError, match="the rule of copy returned"):
            eg.define_op(np.copy, rule=lambda x, wrong=declaration: wrong)(1)


def test_attributes_that_compare_equal_are_told_apart():
    seen = []
    op = eg.define_op(lambda x, *, k: seen.append(repr(k)) or x, name="spy")
    for k in (1, 1.0, True, 0.0, -0.0, [1], np.float32):
        op(0, k=k).numpy()
    assert seen == ["1", "1.0", "True", "0.0", "-0.0", "(1,)", "dtype('float32')"]


@pytest.mark.parametrize("wrap", [lambda kept: kept[0], lambda kept: kept[0][:], lambda kept: kept])
def test_memory_that_the_function_keeps_is_not_shared(wrap):
    kept = [np.zeros(2)]

    def fill(x):
        kept[0][:] = x
        return wrap(kept)

    several = wrap(kept) is kept
    op = eg.define_op(fill, rule=lambda x: [x] if several else x)
    first, second = op([1.0, 1.0]), op([2.0, 2.0])
    assert np.ravel(np.array([first, second])).tolist() == [1, 1, 2, 2]


def test_a_fresh_result_is_not_copied():
    addresses = []

    @eg.define_op
    def fresh(x):
        result = x + 1
        addresses.append(result.ctypes.data)
        return result

    assert [fresh(eg.ones(9)).numpy().ctypes.data] == addresses


def test_the_function_runs_on_a_worker_and_may_use_eagerly():
    threads = []

    @eg.define_op(rule=lambda x: x)
    def nested(x):
        threads.append(threading.current_thread())
        return eg.asarray(x) + 1

    assert nested(eg.ones((2, 3)).T).tolist() == [[2, 2]] * 3
    assert threading.current_thread() not in threads


def test_a_name_can_be_used_again_but_a_built_in_op_stays():
    old, new = (eg.define_op(function, name="again") for function in (np.flip, np.copy))
    assert (old([1, 2]).tolist(), new([1, 2]).tolist()) == ([2, 1], [1, 2])
    assert registry["again"] is new.op
    built_in = registry["add"]
    for _ in range(2):
        assert eg.define_op(lambda x: -x, name="add")(1).item() == -1
    assert registry["add"] is built_in


def test_a_ufunc_is_an_elementwise_op():
    expit, x = eg.define_op(scipy.special.expit), np.float32([-1, 0, 2])
    assert expit.op.kind is Kind.ELEMENTWISE
    np.testing.assert_array_equal(expit(x).numpy(), scipy.special.expit(x), strict=True)
    assert eg.define_op(scipy.special.xlogy)(2, x).dtype == scipy.special.xlogy(2, x).dtype
    with pytest.raises(TypeError, match="expit takes 1 operands, and got 2"):
        expit(x, x)
    with pytest.raises(TypeError, match="expit is not defined for complex"):
        expit(1j)


def test_a_ufunc_may_have_several_results():
    whole, rest = eg.define_op(np.divmod)(eg.asarray([7, 9], dtype=eg.int8), 4)
    assert (whole.tolist(), rest.tolist(), rest.dtype) == ([1, 2], [3, 1], eg.int8)


@pytest.mark.parametrize("signatures", [[], ["float64(float64, float64)"]])
def test_numba_ufuncs_work_whenever_they_are_compiled(signatures):
    ufunc = numba.vectorize(signatures)(lambda x, y: x * y + 1)
    assert eg.define_op(ufunc)(eg.arange(3.0), 2).tolist() == [1, 3, 5]
    assert ufunc(eg.arange(3.0), 2.0).tolist() == [1, 3, 5]


def test_a_numba_ufunc_runs_alone_by_default():
    halve = eg.define_op(numba.vectorize(["float64(float64)"])(lambda x: x / 2))
    assert halve.op.can_fail() and not eg.define_op(scipy.special.expit).op.can_fail()


def test_scipy_ufuncs_and_numba_ufuncs_that_cannot_raise_join_fused_batches(gate):
    assert eg.warm_up()
    halve = eg.define_op(can_raise=False)(numba.vectorize(["float64(float64)"])(lambda x: x / 2))
    values = np.linspace(0, 1, 10_000)
    with eg.Executor() as executor:
        shut = gate(executor)
        result = halve(scipy.special.expit(eg.asarray(values) + 1)) * 3
        shut.open()
        assert result.tobytes() == (scipy.special.expit(values + 1) / 2 * 3).tobytes()
        assert executor.statistics().engine == 4


@pytest.mark.parametrize("wrap", [eg.define_op, lambda ufunc: ufunc])
def test_a_numba_ufunc_that_raises_fails_its_node(wrap):
    @numba.vectorize(["float64(float64)"])
    def checked(x):
        if x < 0:
            raise ValueError("negative")
        return x

    assert eg.warm_up()
    result = wrap(checked)(500_000 - eg.arange(1e6)) + 1
    with pytest.raises(ValueError, match="negative"):
        result.numpy()


def test_ufuncs_that_are_not_elementwise_on_numbers_are_refused():
    with pytest.raises(TypeError, match="Python objects"):
        eg.define_op(np.frompyfunc(abs, 1, 1))
    with pytest.raises(TypeError, match="whole axes"):
        eg.define_op(np.vecdot)


def test_an_op_that_waits_for_a_node_queued_behind_it_raises(gate):
    later = []
    stuck = eg.define_op(lambda x: later[0].numpy())
    with eg.Executor() as executor:
        shut = gate(executor)
        result = stuck(eg.ones(2))
        later.append(eg.ones(2) + 1)
        shut.open()
        with pytest.raises(eg.DeadlockError):
            result.numpy(30)


def test_a_ufunc_under_scipys_errstate_never_fails_with_the_engines_error(caplog):
    import scipy.special

    eg.cpu.warm_up()
    gammaln = eg.define_op(scipy.special.gammaln)
    with (
        pytest.raises(scipy.special.SpecialFunctionError),
        eg.Executor(mode="sync"),
        scipy.special.errstate(all="raise"),
    ):
        gammaln(eg.asarray(np.zeros(400_000)))
    assert not caplog.records
