"""Copying and saving an injected model."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
import safetensors.torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch_support import (  # noqa: E402
    PANELS,
    X,
    assert_close,
    assorted,
    injected,
    is_sparse,
    perceptron,
)

import ust.torch  # noqa: E402

HERE = Path(__file__).parent


def _through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("format", ["csr", "dia + csr"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), _through_torch_save],
)
def test_copies_are_independent(duplicate, format):
    model, dense = injected(perceptron(), X, format)
    twin = duplicate(model)
    assert is_sparse(twin[0]) and torch.equal(twin(X), model(X))
    twin.load_state_dict(perceptron(seed=1).state_dict())
    assert_close(model(X), dense(X))
    assert list(model.state_dict()) == list(dense.state_dict())
    assert_close(model.state_dict(), dense.state_dict(), 0)


def _through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def _through_weights_only(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_safetensors, _through_weights_only])
def test_copies_of_a_state_dict_are_plain_and_current(duplicate):
    model, dense = injected(perceptron(), X)
    state = model.state_dict() | {"bare": model[0].weight.detach()}
    del state["0.weight"]
    for each in (*model.parameters(), *dense.parameters()):
        each.data.neg_()
    copied = duplicate(state)
    assert {type(each) for each in copied.values()} == {torch.Tensor}
    copied["0.weight"] = copied.pop("bare")
    assert_close(copied, dense.state_dict(), 0)


def test_a_dense_model_takes_over_a_state_dict():
    (model, dense), other = injected(perceptron(), X), perceptron(seed=1)
    other.load_state_dict(model.state_dict(), assign=True)
    assert all(type(each) is nn.Parameter and each.requires_grad for each in other.parameters())
    other[2].weight.data = model.state_dict()["2.weight"]
    assert_close(other(X), dense(X))
    assert_close(ust.asarray(model.state_dict()["0.weight"], "csr") @ X.T, dense[0].weight @ X.T)


def assorted_and_injected():
    model = assorted(0)
    ust.torch.prune(model, 0.75)
    prune.l1_unstructured(model[7], "weight", 0.75)
    formats = {model[0]: PANELS, model[3]: "bitmap", model[6]: "bsr(2, 2) + csr"}
    ust.torch.inject(model, X, format=lambda layer: formats.get(layer, "dense"))
    return model


def test_save_and_load(tmp_path, monkeypatch):
    model, fresh = assorted_and_injected(), assorted(1)
    ust.torch.save(model, tmp_path / "model.safetensors")
    monkeypatch.setattr(ust.torch.choice, "choose", None)
    ust.torch.load(fresh, tmp_path / "model.safetensors")
    assert str(fresh) == str(model) and fresh[0].weight is fresh[1].weight
    assert torch.equal(fresh(X), model(X))
    assert_close(fresh.state_dict(), model.state_dict(), 0)


def test_the_first_checkpoint_still_opens():
    model = assorted(1)
    ust.torch.load(model, HERE / "golden" / "model_1.safetensors")
    assert [n for n, layer in enumerate(model) if is_sparse(layer)] == [0, 1, 3, 6]
    expected = json.loads((HERE / "golden" / "model_1.json").read_text())
    assert_close(model(torch.linspace(-9, 9, 48).view(2, 24)), torch.tensor(expected))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(version=2), "upgrade ust"),
        (lambda tensors, header: header.pop("tied"), "not a file from"),
        (lambda tensors, header: tensors["0.weight:0.crd.2"].fill_(200), "not a file from"),
        (lambda tensors, header: header["weights"]["0.weight"].update(shape=[9, 9]), "no weight"),
        (lambda tensors, header: tensors.pop("4.bias"), "the file has nothing"),
        (lambda tensors, header: tensors.update({"0.weight_values": torch.ones(3)}), r"\(3,\)"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(damage, message, tmp_path):
    with safetensors.safe_open(HERE / "golden" / "model_1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["ust"])
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    damage(tensors, header)
    safetensors.torch.save_file(tensors, tmp_path / "damaged", {"ust": json.dumps(header)})
    model = assorted(1)
    with pytest.raises(ValueError, match=message):
        ust.torch.load(model, tmp_path / "damaged")
    assert not is_sparse(model[0])
    assert_close(model.state_dict(), assorted(1).state_dict(), 0)
