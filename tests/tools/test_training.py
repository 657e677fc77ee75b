"""The digits example, and a real model's gradients."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import eagerly as eg
import minilm
import train_digits


@pytest.mark.parametrize(
    ("options", "least"),
    [(["--epochs", "2"], 0.85), pytest.param([], 0.97, marks=pytest.mark.real_model)],
)
def test_the_saved_weights_have_the_reported_accuracy(options, least, tmp_path, capsys):
    train_digits.main([*options, "-o", str(tmp_path / "weights")])
    weights = {name: eg.asarray(each) for name, each in load_file(tmp_path / "weights").items()}
    _, images, _, labels = train_digits.load_data()
    accuracy = np.mean(train_digits.logits(weights, eg.asarray(images)).numpy().argmax(1) == labels)
    assert accuracy >= least
    assert f"{accuracy:.1%}" in capsys.readouterr().out


def test_a_path_that_cannot_be_written_is_refused_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train_digits.main(["-o", str(tmp_path / "absent" / "weights")])
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.real_model
@pytest.mark.timeout(600)  # it may have to download the model
def test_the_gradients_of_a_layer_agree_with_pytorch():
    import attrs
    import torch
    from transformers import AutoModel

    model = minilm.load()
    lines = ["A queue keeps its order.", "Gradients are only more work for the same queue."]
    ids, mask = minilm.pad([model.tokenizer.encode(line).ids for line in lines])
    direction = np.random.default_rng(0).normal(size=(2, model.config.width)).astype("f4")

    used = ("embeddings.", "encoder.layer.0.")
    weights = {key: eg.Variable(x) for key, x in model.weights.items() if key.startswith(used)}
    with eg.GradientTape() as tape:
        config = attrs.evolve(model.config, layers=1)
        vectors = minilm.forward(eg, config, weights, eg.asarray(ids), eg.asarray(mask))
    ours = tape.gradient(vectors, weights, direction)

    bert = AutoModel.from_pretrained(minilm.NAME).eval()
    bert.encoder.layer = bert.encoder.layer[:1]
    mask = torch.from_numpy(mask)
    states = bert(input_ids=torch.from_numpy(ids), attention_mask=mask).last_hidden_state
    mean = (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
    torch.nn.functional.normalize(mean).backward(torch.from_numpy(direction))

    assert len(ours) == 21
    for key, gradient in ours.items():
        expected = bert.get_parameter(key).grad.numpy()
        expected = expected.T if key.startswith("encoder.") else expected
        tolerance = 1e-4 * np.abs(expected).max() + 1e-6
        np.testing.assert_allclose(gradient.numpy(), expected, 0, tolerance, err_msg=key)
