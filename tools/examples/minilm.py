"""all-MiniLM-L6-v2, a BERT encoder for sentences, written against an array namespace.

`xp` is eagerly, or anything with the array API and an `nn` with softmax, gelu and layer_norm.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@attrs.frozen
class Config:
    layers: int
    heads: int
    width: int
    eps: float


@attrs.frozen
class Model:
    config: Config
    weights: dict[str, NDArray[np.float32]]  # BERT's names; dense matrices are (inputs, outputs)
    tokenizer: Tokenizer  # truncates, and does not pad


def load(name: str = NAME) -> Model:
    """Read a model from a folder or, failing that, from the Hugging Face hub and its cache."""

    def path(file: str) -> Path:
        return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))

    bert = json.loads(path("config.json").read_bytes())
    config = Config(
        layers=bert["num_hidden_layers"],
        heads=bert["num_attention_heads"],
        width=bert["hidden_size"],
        eps=bert["layer_norm_eps"],
    )
    weights = {
        key: np.ascontiguousarray(array.T if key.startswith("encoder.") else array, np.float32)
        for key, array in load_file(path("model.safetensors")).items()
        if key.endswith(("weight", "bias")) and not key.startswith("pooler.")
    }
    tokenizer = Tokenizer.from_file(str(path("tokenizer.json")))
    tokenizer.no_padding()
    # The length in tokenizer.json is not the one that sentence-transformers uses.
    sentences = json.loads(path("sentence_bert_config.json").read_bytes())
    tokenizer.enable_truncation(sentences["max_seq_length"])
    return Model(config, weights, tokenizer)


def forward(xp: Any, config: Config, weights: Mapping[str, Any], ids: Any, mask: Any) -> Any:
    """One unit vector for each row of token `ids`. `mask` is 1.0 at tokens and 0.0 at padding."""
    batch, length = ids.shape
    head_width = config.width // config.heads

    def dense(name: str, x: Any) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: Any) -> Any:
        weight, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return xp.nn.layer_norm(x, weight, bias, eps=config.eps)

    def heads(name: str, x: Any) -> Any:
        split = xp.reshape(dense(name, x), (batch, length, config.heads, head_width))
        return xp.permute_dims(split, (0, 2, 1, 3))

    def attend(name: str, x: Any) -> Any:
        query, key, value = (heads(f"{name}.{part}", x) for part in ("query", "key", "value"))
        scores = query @ xp.matrix_transpose(key) * (1 / math.sqrt(head_width)) + ignore_padding
        mixed = xp.nn.softmax(scores, axis=-1) @ value
        return xp.reshape(xp.permute_dims(mixed, (0, 2, 1, 3)), x.shape)

    ignore_padding = (mask[:, None, None, :] - 1) * 1e9
    words = xp.take(weights["embeddings.word_embeddings.weight"], xp.reshape(ids, (-1,)), axis=0)
    x = norm(
        "embeddings",
        xp.reshape(words, (batch, length, config.width))
        + weights["embeddings.token_type_embeddings.weight"][0, :]
        + weights["embeddings.position_embeddings.weight"][:length, :],
    )
    for layer in (f"encoder.layer.{index}" for index in range(config.layers)):
        output = f"{layer}.attention.output"
        x = norm(output, dense(f"{output}.dense", attend(f"{layer}.attention.self", x)) + x)
        output = f"{layer}.output"
        x = norm(
            output,
            dense(f"{output}.dense", xp.nn.gelu(dense(f"{layer}.intermediate.dense", x))) + x,
        )
    mean = xp.sum(x * mask[:, :, None], axis=1) / xp.sum(mask, axis=1, keepdims=True)
    return mean / xp.maximum(xp.sqrt(xp.sum(mean * mean, axis=-1, keepdims=True)), 1e-12)


def pad(sentences: list[list[int]]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The `ids` and `mask` of tokenised sentences."""
    lengths = np.array([len(tokens) for tokens in sentences])
    is_token = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(is_token.shape, np.int64)
    ids[is_token] = np.concatenate(sentences)
    return ids, is_token.astype(np.float32)
