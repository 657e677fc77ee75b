import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import eagerly as eg
import embed
import embed_served
import minilm
from tests.servers import TOKEN
from tools.benchmarks.libraries import NUMPY
from tools.benchmarks.model import pytorch_model

WORDS = ["[UNK]", "[CLS]", "[SEP]", "red", "green", "blue", "café"]
WIDTH, INNER, MAX_TOKENS = 8, 12, 10


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A folder that holds a random two-layer model, in the real one's files."""
    folder = tmp_path_factory.mktemp("model")
    shapes = {
        "embeddings.word_embeddings.weight": (len(WORDS), WIDTH),
        "embeddings.position_embeddings.weight": (MAX_TOKENS, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
        "embeddings.LayerNorm.weight": (WIDTH,),
        "embeddings.LayerNorm.bias": (WIDTH,),
    }
    parts = {
        **{f"attention.self.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")},
        "attention.output.dense": (WIDTH, WIDTH),
        "attention.output.LayerNorm": (WIDTH,),
        "intermediate.dense": (INNER, WIDTH),
        "output.dense": (WIDTH, INNER),
        "output.LayerNorm": (WIDTH,),
    }
    for layer in range(2):
        for part, shape in parts.items():
            shapes[f"encoder.layer.{layer}.{part}.weight"] = shape
            shapes[f"encoder.layer.{layer}.{part}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "hidden_size": WIDTH,
        "layer_norm_eps": 1e-12,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": MAX_TOKENS}))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def run(tiny_model, tmp_path):
    def run(content, *options):
        source = tmp_path / "lines.txt"
        if content is not None:
            source.write_bytes(content)
        embed.main([str(source), "--model", tiny_model, *options])
        return np.load(tmp_path / "lines.npy")

    return run


def test_each_line_gets_the_row_that_numpy_gives_it_alone(run, tiny_model, monkeypatch):
    monkeypatch.setattr(embed, "WINDOW_LINES", 16)
    monkeypatch.setattr(embed, "BATCH_TOKENS", 30)
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(MAX_TOKENS, size=40), 0, 5 * MAX_TOKENS]
    lines = [" ".join(rng.choice(WORDS[3:], length)) for length in lengths]
    model = minilm.load(tiny_model)
    alone = [minilm.pad([model.tokenizer.encode(line).ids]) for line in lines]
    expected = [minilm.forward(NUMPY, model.config, model.weights, *each)[0] for each in alone]
    rows = run("\n".join(lines).encode())
    np.testing.assert_allclose(rows, expected, atol=1e-5, strict=True)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-6)


def test_lines_are_read_a_window_at_a_time(tiny_model):
    lines = iter(["red"] * 3 * embed.WINDOW_LINES)
    next(embed.batches(minilm.load(tiny_model), lines))
    assert len(list(lines)) == 2 * embed.WINDOW_LINES


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("café red\n\nblue".encode(), []),
        ("café red\r\n\r\nblue\r\n".encode("utf-8-sig"), []),
        ("café red\r\rblue\r".encode(), []),
        ("café red\r\n\r\nblue\r\n".encode("utf-16"), ["--encoding", "utf-16"]),
        ("café red\n\nblue\n".encode("cp1252"), ["--encoding", "cp1252"]),
    ],
)
def test_how_a_file_was_saved_does_not_matter(run, content, options):
    np.testing.assert_array_equal(run(content, *options), run("café red\n\nblue\n".encode()))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file.*lines.txt"),
        (b"", [], "lines.txt is empty"),
        ("café\n".encode("cp1252"), [], "lines.txt is not UTF-8 text.*--encoding"),
        ("red\n".encode("utf-16-le"), [], "line 1 holds a NUL.*--encoding"),
        (b"red\n", ["--encoding", "klingon"], "unknown encoding: klingon"),
        (b"red\n", ["--output", "lines.txt"], "cannot write over lines.txt"),
        (b"red\n", ["--output", "absent/out.npy"], "No such file.*absent"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(
    run, content, options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run(content, *options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content] * (content is not None)


def test_a_failed_run_leaves_the_earlier_output(run, tmp_path, monkeypatch):
    earlier = run(b"red\n")
    monkeypatch.setattr(minilm, "forward", lambda *arguments: 1 / 0)
    with pytest.raises(ExceptionGroup) as caught:
        run(b"green\nblue\n")
    assert caught.group_contains(ZeroDivisionError)
    np.testing.assert_array_equal(np.load(tmp_path / "lines.npy"), earlier)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lines.npy", "lines.txt"]


@pytest.mark.real_model
@pytest.mark.timeout(600)  # it may have to download the model
def test_embeddings_agree_with_the_pytorch_model(tmp_path):
    from transformers import AutoTokenizer

    lines = [
        "A queue keeps its order.",
        "",
        "Naïve café owners in Zürich don't read 日本語.",
        " ".join(f"Sentence {number} is past the truncation length." for number in range(60)),
        *(f"{count} items: {'apples and pears, ' * count}" for count in range(30)),
    ]
    source, output = tmp_path / "lines.txt", tmp_path / "vectors.npy"
    source.write_text("\n".join(lines), "utf-8")
    subprocess.run([sys.executable, embed.__file__, source, "-o", output], check=True)
    tokenizer = AutoTokenizer.from_pretrained(minilm.NAME)
    tokens = tokenizer(lines, padding=True, truncation=True, max_length=256, return_tensors="np")
    expected = pytorch_model()(tokens["input_ids"], tokens["attention_mask"])
    np.testing.assert_allclose(np.load(output), expected, rtol=0, atol=1e-4, strict=True)


def check_one_saved_trace_serves_every_batch(name, folder):
    model, runs = minilm.load(name), []
    weights = {key: eg.asarray(array) for key, array in model.weights.items()}
    signature = [eg.TensorSpec((None, None), dtype) for dtype in (eg.int64, eg.float32)]

    @eg.function(input_signature=signature)
    def encode(ids, mask):
        runs.append(None)
        return minilm.forward(eg, model.config, weights, ids, mask)

    for sentences in ([[1]], [[1, 3, 4, 2], [1, 2]], [[1, 5, 2]] * 3, [[1, 3, 4, 5, 6, 3, 2]] * 5):
        ids, mask = minilm.pad(sentences)
        eager = minilm.forward(eg, model.config, weights, eg.asarray(ids), eg.asarray(mask))
        np.testing.assert_array_equal(encode(ids, mask), eager)
    encode.trace().save(folder / "graph")
    assert len(runs) == 1
    np.save(folder / "ids.npy", ids)
    np.save(folder / "mask.npy", mask)
    command = "import sys; from eagerly.tools.cli import main; sys.exit(main())"
    arguments = ["run", "graph", "ids.npy", "mask.npy"]
    subprocess.run([sys.executable, "-c", command, *arguments], cwd=folder, check=True)
    np.testing.assert_allclose(np.load(folder / "output_0.npy"), eager, atol=1e-6)


def test_the_model_is_traced_once_and_runs_in_a_new_process(tiny_model, tmp_path):
    check_one_saved_trace_serves_every_batch(tiny_model, tmp_path)


@pytest.mark.real_model
def test_the_real_model_is_traced_once_and_runs_in_a_new_process(tmp_path):
    check_one_saved_trace_serves_every_batch(minilm.NAME, tmp_path)


@pytest.mark.slow
def test_one_worker_serves_the_model_to_several_processes(
    tiny_model, start_server, tmp_path, monkeypatch
):
    embed_served.main(["--model", tiny_model, "export", str(tmp_path / "minilm.graph")])
    server = start_server("--graph", f"minilm={tmp_path / 'minilm.graph'}")
    rng, model = np.random.default_rng(0), minilm.load(tiny_model)
    texts = {
        tmp_path / f"{count}.txt": [
            " ".join(rng.choice(WORDS[3:], length)) for length in rng.integers(12, size=count)
        ]
        for count in (1, 7, 400)
    }
    for path, lines in texts.items():
        path.write_text("\n".join(lines) + "\n", "utf-8")
    monkeypatch.setenv("EAGERLY_TOKEN", TOKEN)
    embed_served.main(
        ["--model", tiny_model, "embed", "--worker", server.address, *map(str, texts)]
    )
    for path, lines in texts.items():
        batch = minilm.pad([model.tokenizer.encode(line).ids for line in lines])
        expected = minilm.forward(NUMPY, model.config, model.weights, *batch)
        np.testing.assert_allclose(np.load(f"{path}.npy"), expected, atol=1e-5, strict=True)
    assert "is client 3" in server.log
    (bad := tmp_path / "bad.txt").write_text("café", "cp1252")
    with pytest.raises(SystemExit, match=r"bad\.txt is not UTF-8"):
        embed_served.main(["--model", tiny_model, "embed", "--worker", server.address, str(bad)])
