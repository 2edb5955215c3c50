import numpy as np
import pytest
import torch

from mindgap.training.similarity import centred_gram, linear_cka, neighbour_accuracy


def test_cka_and_separation():
    x, y = np.random.default_rng(0).normal(size=(2, 30, 5))
    a, b = x - x.mean(0), y - y.mean(0)
    expected = np.linalg.norm(a.T @ b) ** 2 / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)
    grams = [centred_gram(torch.tensor(features)) for features in (x, y, 3 * x + 1, 0 * x)]
    assert [linear_cka(grams[0], other) for other in grams[1:]] == pytest.approx([expected, 1, 0])
    points = torch.tensor([[1, 0], [9, 1], [0, 1], [0.1, 1]])
    assert neighbour_accuracy(points, torch.tensor([0, 0, 1, 0])) == 50
