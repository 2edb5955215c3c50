import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms.functional import rotate

from mindgap.data import examples
from mindgap.data.dataset import Dataset
from mindgap.data.readers.mnist import load_mnist
from mindgap.data.tasks import cut_into_tasks


@pytest.mark.parametrize("resident", [True, False])
def test_rotation_is_torchvisions(digits, resident, monkeypatch):
    monkeypatch.setattr(examples, "RESIDENT_BYTES", 2**30 * resident)
    dataset = load_mnist(digits, None)
    test = examples.Examples(cut_into_tasks(dataset, "rotation", angles=[0, 60]), "test").to(torch.device("cpu"))
    assert torch.equal(test.fetch(test.rows(2))[0], rotate(torch.tensor(dataset.inputs[dataset.is_test]), 60) / 255)


def test_crop_and_flip_per_image():
    images = torch.rand(2, 3, 6, 5)
    found = examples.crop_and_flip(images, torch.tensor([[0.0, 0.99, 0.9], [0.5, 0.3, 0.1]]))
    padded = F.pad(images, [4] * 4)
    assert torch.equal(found[0], padded[0, :, 0:6, 8:13])
    assert torch.equal(found[1], padded[1, :, 4:10, 2:7].flip(-1))


@pytest.mark.parametrize("cut", ["class", "random", "permutation"])
def test_validation_is_stratified_and_apart_from_the_test_rows(cut):
    dataset = Dataset(np.zeros((400, 3)), np.arange(400) // 100, list("abcd")).with_split(0.2)
    tasks = cut_into_tasks(dataset, cut, task_count=2, validation=0.25).tasks
    train, scored = (np.unique(np.concatenate([getattr(task, side) for task in tasks])) for side in ("train", "test"))
    assert np.bincount(dataset.labels[scored]).tolist() == [20] * 4
    assert sorted([*train, *scored]) == np.flatnonzero(~dataset.is_test).tolist()


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("draws", [None, np.full((3, 3), 0.5)])
def test_grey_images_do_not_turn_a_model_channels_last(resident, draws):
    """Not every model trains correctly in that layout."""
    dataset = Dataset(np.zeros((40, 6, 5), np.uint8)[:, None], np.arange(40) % 2, list("ab")).with_split(0.2)
    rows = examples.Examples(cut_into_tasks(dataset, "random", task_count=2), "train")
    inputs, _ = (rows.to(torch.device("cpu")) if resident else rows).fetch(np.arange(3), draws)
    assert F.conv2d(inputs, torch.ones(4, 1, 3, 3)).is_contiguous()
