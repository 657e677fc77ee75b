"""all-MiniLM-L6-v2, from token ids to embeddings. The weights are downloaded on first use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import eagerly as eg
from tools.examples import minilm

from .harness import OURS, PRODUCTS, Case, Settings, Target
from .libraries import NUMPY, installed

_TRACED = "eagerly traced"


def pytorch_model() -> Callable[[Any, Any], Any]:
    """`(ids, mask)` to embeddings, by transformers' model and sentence-transformers' pooling."""
    import torch
    from transformers import AutoModel

    bert = AutoModel.from_pretrained(minilm.NAME).eval()

    def forward(ids: Any, mask: Any) -> Any:
        with torch.inference_mode():
            ids, mask = torch.from_numpy(ids), torch.from_numpy(mask)
            states = bert(input_ids=ids, attention_mask=mask).last_hidden_state
            mean = (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
            return torch.nn.functional.normalize(mean).numpy()

    return forward


def model(settings: Settings) -> Iterator[Case]:
    loaded = minilm.load()
    tensors = {name: eg.asarray(array) for name, array in loaded.weights.items()}

    def ours(ids: Any, mask: Any) -> Any:
        return minilm.forward(eg, loaded.config, tensors, eg.asarray(ids), eg.asarray(mask)).numpy()

    def traced(ids: Any, mask: Any) -> Any:
        return graph(eg.asarray(ids), eg.asarray(mask)).numpy()

    def dense_products(ids: Any, mask: Any) -> None:
        rows = {width: np.ones((ids.size, width), "f4") for width in {*map(len, matrices)}}
        for matrix in matrices:
            rows[len(matrix)] @ matrix

    graph = eg.function(lambda ids, mask: minilm.forward(eg, loaded.config, tensors, ids, mask))
    matrices = [
        x for name, x in loaded.weights.items() if name.startswith("encoder") and x.ndim == 2
    ]
    forwards: dict[str, Callable[[Any, Any], Any]] = {
        OURS: ours,
        _TRACED: traced,
        PRODUCTS: dense_products,
        "NumPy": partial(minilm.forward, NUMPY, loaded.config, loaded.weights),
    }
    if installed("torch") and installed("transformers"):
        forwards["PyTorch"] = pytorch_model()
    rng, vocabulary = np.random.default_rng(0), loaded.tokenizer.get_vocab_size()
    targets = [
        Target(["NumPy"], 1.5),
        Target(["PyTorch"], 1),
        Target([_TRACED]),
        Target([PRODUCTS]),
    ]
    for length in (16,) if settings.quick else (16, 128):
        for batch in 1, 32:
            lengths = [length, *rng.integers(length // 2, length + 1, batch - 1)]
            inputs = minilm.pad([rng.integers(vocabulary, size=n).tolist() for n in lengths])
            contenders = {name: partial(forward, *inputs) for name, forward in forwards.items()}
            yield Case(f"batch of {batch}, {length} tokens", contenders, targets)
