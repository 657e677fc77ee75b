"""Saved graphs: what they keep, and what loading refuses."""

import copy
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import eagerly as eg
from eagerly._devices._checks import bind_untrusted
from eagerly._devices._encoding import _is_private
from eagerly._ir._op import registry
from eagerly._ir._spec import spec_like
from eagerly.ops._core._dispatch import apply
from eagerly.ops._core._dtypes import DTYPES
from eagerly.ops._core._examples import Sampler
from eagerly.ops._graphs._files import _checksum

FIXTURES = Path(__file__).parent / "fixtures"
X = np.arange(12.0).reshape(4, 3)
ROWS = eg.TensorSpec((None, 3), eg.float64)
# Taken at import, before other tests define ops.
STORABLE = [op for op in registry.values() if op.example and not _is_private(op)]


def reloaded(graph, folder):
    graph.save(folder / "graph")
    return eg.Graph.load(folder / "graph")


def every_op():
    """The graph of a fixture. To add one for new ops, save it, and its results with `np.savez`."""

    def program(x):
        results = {}
        for op in STORABLE:
            rng = np.random.default_rng(list(op.name.encode()))
            draws = (op.example(Sampler(rng, [np.dtype("f8")])) for _ in range(100))
            arrays, attrs = next(d for d in draws if all(array.size for array in d[0]))
            result = apply(op, *arrays, **attrs)
            for index, part in enumerate(result if type(result) is tuple else (result,)):
                results[f"{op.name}.{index}"] = part
        results |= {f"dtype.{dtype}": eg.asarray(X.astype(dtype)) for dtype in DTYPES}
        return results | stateful(x)

    total, rng = eg.Variable(np.ones(3), name="total"), eg.random.default_rng(5)

    def stateful(x):
        total.assign_add(eg.sum(x, axis=0) / x.shape[0])
        return {
            "variable": total * 1,
            "draw": rng.normal(size=x.shape),
            "cond": eg.cond(x[0, 0] < 1, lambda: x.reshape(x.size), lambda: -x.reshape(-1)),
            "loop": eg.while_loop(lambda y: eg.sum(y) < 500, lambda y: y * 2, x),
        }

    names = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "eagerly.ops._tracing._function.optimize", lambda graph: graph
        )  # which would fold
        traced = eg.function(lambda x: (names.extend(r := program(x)), list(r.values()))[1])
        graph = traced.trace(ROWS)
    return graph.extract(
        ["x"], dict(zip(names, graph.outputs, strict=True)), controls=[graph.effects[0].value]
    )


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_files_of_earlier_releases_give_the_results_that_they_gave(path):
    results = eg.Graph.load(path)(X)
    with np.load(path.with_suffix(".npz")) as expected:
        assert set(results) == set(expected)
        for name, result in results.items():
            got, want = result.numpy(), expected[name]
            if name.split(".")[0] in ("eig", "eigh", "qr", "svd"):  # LAPACK chooses the signs
                got, want = abs(got), abs(want)
            np.testing.assert_allclose(got, want, 1e-7, 1e-9, err_msg=name, strict=True)


def test_a_retired_op_becomes_a_view_and_a_copy_and_every_value_keeps_its_name(tmp_path):
    steps = read(path := FIXTURES / "retired.safetensors")[0]["steps"]
    for graph in (old := eg.Graph.load(path), reloaded(old, tmp_path)):
        for at, step in enumerate(steps):
            op = graph.steps[graph.slot_of(f"{step['op']}_{at}")].op.name
            assert op == ("pack" if step["op"] in ("real", "imag") else step["op"])
        assert graph(X[:2])["cond"].tolist() == X[1::-1].tolist()
        assert graph.variables["total"].tolist() == (X[:2].sum(0) * 1.5).tolist()


@pytest.mark.parametrize("after", [-1, 6, 99])
def test_a_write_out_of_order_is_refused_beside_a_retired_op(tmp_path, after):
    data, arrays = read(FIXTURES / "retired.safetensors")
    data["effects"] = [[*data["effects"][0][:2], after]]
    write(tmp_path / "graph", data, arrays)
    with pytest.raises(ValueError, match="out of order"):
        eg.Graph.load(tmp_path / "graph")


def test_a_users_op_does_not_take_the_name_of_a_retired_one(tmp_path):
    def real(x):
        return x + 1

    try:
        graph = reloaded(eg.function(eg.define_op(real)).trace(X), tmp_path)
    finally:
        del registry["user.real"]
    np.testing.assert_array_equal(graph(X), X + 1)


def test_the_fixtures_cover_every_op_that_can_be_stored():
    graphs = map(eg.Graph.load, FIXTURES.glob("*.safetensors"))
    covered = {step.op.name for graph in graphs for step in graph.steps}
    assert {op.name for op in STORABLE} | {"part", "cond", "while_loop"} <= covered


@pytest.mark.parametrize("op", STORABLE, ids=lambda op: op.name)
def test_the_checks_pass_what_an_op_is_meant_to_take(op):
    for seed in range(10):
        arrays, attrs = op.example(Sampler(np.random.default_rng(seed), DTYPES))
        assert bind_untrusted(op, tuple(map(spec_like, arrays)), tuple(attrs.items())).op is op


@pytest.mark.parametrize(
    ("name", "param", "value"),
    [
        ("sort", "descending", 1),  # an annotation in the reference
        ("var", "correction", 1),  # in the decomposition
        ("linspace", "num", -1),  # in the rule
        ("conv2d", "groups", 0),
        ("diff", "n", 4097),
        ("concat", "axis", 64),  # a common form
        ("vecdot", "axis", 0),  # an entry in `forms`
        ("slice", "key", ("array",)),
        ("pinv", "rtol", None),  # an operand's name
        ("to_device", "keep", True),
    ],
)
def test_the_checks_hold_each_param_to_its_declared_form(name, param, value):
    with pytest.raises(ValueError, match=f"cannot have the attribute {param}"):
        bind_untrusted(registry[name], (), ((param, value),))


def test_variables_and_generators_are_saved_as_they_stand_and_go_on_apart(tmp_path):
    total, rng = eg.Variable(1.0, name="total", trainable=False), eg.random.default_rng(3)

    @eg.function
    def step():
        total.assign_add(1.0)
        return total + rng.random() * rng.random()

    step()
    loaded = reloaded(step.trace(), tmp_path)
    assert [loaded().item() for _ in range(3)] == [step().item() for _ in range(3)]
    loaded()
    assert (total.item(), loaded.variables["total"].item()) == (5, 6)
    assert not loaded.variables["total"].trainable


def test_a_captured_tensor_keeps_the_layout_that_its_sums_depend_on(tmp_path):
    weight = eg.asarray(np.random.default_rng(0).random((300, 200), np.float32)).T
    graph = eg.function(lambda: eg.sum(weight, axis=0)).trace()
    np.testing.assert_array_equal(reloaded(graph, tmp_path)(), graph())


def test_a_users_op_loads_only_where_it_is_defined(tmp_path):
    scaled = eg.define_op(lambda x, by: x * by[1], name="scaled_for_files")
    program = eg.function(lambda x: eg.cond(x[0, 0] < 1, lambda: scaled(x, by=("a", 2)), x.copy))
    graph = program.trace(X)
    np.testing.assert_array_equal(reloaded(graph, tmp_path)(X), X * 2)
    del registry["scaled_for_files"]
    with pytest.raises(ValueError, match="no op 'scaled_for_files': define it"):
        eg.Graph.load(tmp_path / "graph")
    with pytest.raises(ValueError, match="cannot be stored"):
        graph.save(tmp_path / "other")


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space.*{saved.name}"):
        eg.function(abs).trace(X).save(saved)
    assert (list(saved.parent.iterdir()), saved.read_bytes()) == ([saved], before)


@pytest.fixture
def saved(tmp_path):
    weight, count = eg.asarray(np.ones((3, 3))), eg.Variable(0.0)

    def program(x):
        count.assign_add(1.0)
        y = eg.tanh(x @ weight)[::-1] * x.shape[0]
        y[:1] = 2
        y = eg.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y + x), (0, y))[1]
        return eg.sum(y, axis=0), eg.linalg.qr(y.reshape(x.shape))[0]

    eg.function(program).trace(ROWS).save(tmp_path / "graph")
    return tmp_path / "graph"


def read(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["graph"]), safetensors.numpy.load_file(path)


def write(path, data, arrays, **changes):
    """A file with a right checksum, as another program might write."""
    text = data if isinstance(data, str) else json.dumps(data)
    metadata = {"format": "eagerly.graph", "version": "1", "graph": text}
    metadata |= {"sha256": _checksum(text, arrays), **changes}
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def test_a_cut_file_is_refused(saved):
    content = saved.read_bytes()
    for size in [0, 7, 8, len(content) - 1, *random.Random(0).sample(range(len(content)), 100)]:
        saved.write_bytes(content[:size])
        with pytest.raises(ValueError, match="cut short"):
            eg.Graph.load(saved)


def test_an_altered_byte_is_noticed(saved):
    content, rng = saved.read_bytes(), random.Random(1)
    for at in rng.choices(range(len(content)), k=400):
        altered = bytearray(content)
        altered[at] ^= 1 << rng.randrange(8)
        saved.write_bytes(altered)
        with pytest.raises(ValueError, match="cannot load"):
            eg.Graph.load(saved)


def test_files_that_are_large_newer_foreign_or_deep_are_refused_by_name(saved):
    data, arrays = read(saved)
    with pytest.raises(ValueError, match="more than max_bytes=100"):
        eg.Graph.load(saved, max_bytes=100)
    for text, changes, cause in [
        (data, {"version": "2"}, "version '2'.*upgrade"),
        (data, {"format": "pt"}, "holds no eagerly graph"),
        (data, {"sha256": "0"}, "checksum"),
        ("[" * 100_000, {}, "nested too deeply"),
    ]:
        write(saved, text, arrays, **changes)
        with pytest.raises(ValueError, match=cause):
            eg.Graph.load(saved)


def nested(depth):
    return [nested(depth - 1)] if depth else []


WINDOW = {"size": 3, "stride": 1, "dilation": 1}
SUM = {"keepdims": False, "dtype": {"dtype": "float64"}}
HUGE = {"formula": ["**", 10, {"formula": ["**", 10, 10]}]}


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "cause"),
    [
        ("eval", [-1], {}, "no op 'eval'"),
        ("asarray", [-1], {"dtype": {"dtype": "float64"}}, "private"),
        ("tanh", [0], {}, "neither an input nor an earlier step"),
        ("tanh", [-2], {}, "neither an input nor an earlier step"),
        ("tanh", [-1, -1], {}, "not valid"),
        ("tanh", [-1], {"out": 1}, "cannot have the attribute out"),
        ("astype", [-1], {"dtype": {"dtype": "object"}}, "no dtype 'object'"),
        ("sum", [-1], {"axis": [1, 1], **SUM}, "not axes"),
        ("sum", [-1], {"axis": [True], **SUM}, "cannot have the attribute axis"),
        ("windows", [-1], {"axis": -1, **WINDOW}, "cannot have the attribute axis"),
        ("windows", [-1], {"axis": 1, **WINDOW, "size": 4}, "does not fit"),
        ("slice", [-1], {"key": [[0, 1]]}, "cannot have the attribute key"),
        ("slice", [-1], {"key": nested(200)}, "nested more than"),
        ("broadcast_to", [-1], {"shape": [2**40, 4, 3]}, "larger than the limit"),
        ("broadcast_to", [-1], {"shape": [HUGE]}, "too large"),
        ("assign", [-1, -1], {"path": [["sort", []]], "key": []}, "attribute path"),
        ("write", [-1, -1], {"how": "define_op"}, "attribute how"),
        ("real", [-1], {}, "complex numbers"),
        ("part", [-1], {"index": 0}, "several"),
        ("qr", [-1], {"complete": False}, "one array"),
    ],
)
def test_a_bad_step_is_refused_with_its_cause(tmp_path, op, operands, attrs, cause):
    eg.function(lambda x: -x).trace(X).save(path := tmp_path / "graph")
    data, arrays = read(path)
    write(path, {**data, "steps": [{"op": op, "operands": operands, "attrs": attrs}]}, arrays)
    with pytest.raises(ValueError, match=cause):
        eg.Graph.load(path)


def places(data):
    for key, child in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_a_graph_with_any_field_changed_is_refused_or_keeps_to_its_shapes(saved):
    original, arrays = read(saved)
    rng, refused = random.Random(2), 0
    values = [None, True, 0, 1, -1, -3, 2, 5, 2**70, 1.5, "", "add", "int8", [], [0], [[]], {}]
    for _ in range(int(os.environ.get("EAGERLY_FILE_EXAMPLES", "500"))):
        data = copy.deepcopy(original)
        container, key = rng.choice(list(places(data)))
        container[key] = rng.choice(values)
        write(saved, data, arrays)
        try:
            graph = eg.Graph.load(saved)
        except ValueError as error:
            refused += "cannot load" in str(error)
            continue
        loops = [step for step in data["steps"] if step["op"] == "while_loop"]
        if all(step in original["steps"] for step in loops):  # another may never end
            try:
                results = graph(X)
            except (ValueError, TypeError, IndexError):
                continue
            for result in results if isinstance(results, tuple) else ():
                assert result.numpy().shape == result.shape
    assert refused > 250


def test_a_file_names_the_sources_files_but_not_their_folders(tmp_path):
    eg.function(lambda x: x + 1).trace(eg.ones(2)).save(tmp_path / "graph")
    assert eg.Graph.load(tmp_path / "graph").steps[0].origin.filename == "test_graph_files.py"
