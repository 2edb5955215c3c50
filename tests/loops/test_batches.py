import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mindgap import UserError
from mindgap.loops.evaluation.batches import read_batch, read_batches
from mindgap.loops.evaluation.label_alignment import find_label_alignment

X, Y = torch.arange(20.0).view(5, 4), torch.tensor([0, 1, 2, 1, 0])
IDS = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8]])
MASK = (IDS > 0).long()


class Masked(nn.Linear):
    def forward(self, inputs, lengths):
        return super().forward(inputs) * lengths[:, None]


def scores_and_labels(model, batch):
    scores, labels = find_label_alignment(model, [batch]).scores_and_labels(model, batch)
    return scores[labels != -100], labels[labels != -100]


def gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    "source",
    [
        (X, Y),
        [X, Y.float()[:, None]],
        {"pixel_values": X, "labels": Y, "file": list("abcde")},
        transformers.BatchEncoding({"input": X, "labels": Y}),
        DataLoader(TensorDataset(X, Y), batch_size=2),
        [(X[:0], Y[:0]), (X, Y, list("abcde"))],
    ],
)
def test_every_form_gives_the_same_scores_and_labels(source):
    model = nn.Linear(4, 3)
    pairs = [scores_and_labels(model, batch.to(X.device)) for batch in read_batches(source, model, chunk_size=2)]
    assert torch.allclose(torch.cat([scores for scores, _ in pairs]), model(X))
    assert torch.equal(torch.cat([labels for _, labels in pairs]), Y)


def test_the_signature_says_how_many_items_are_inputs():
    batch = read_batch((X, Y + 7, Y), torch.compile(Masked(4, 3), backend="eager"))
    assert len(batch.args) == 2
    assert torch.equal(batch.labels, Y)


@pytest.mark.parametrize("source", [X, X.split(2), [X, X[:0]], (X, Y), DataLoader(TensorDataset(X), batch_size=3)])
def test_bare_inputs_do_where_no_labels_are_needed(source):
    assert torch.equal(torch.cat([b.args[0] for b in read_batches(source, nn.Linear(4, 3), require_labels=False)]), X)


def test_a_single_logit_is_two_classes():
    scores, labels = scores_and_labels(
        nn.Identity(), read_batch((torch.tensor([-2.0, 3.0]), [0.0, 1.0]), nn.Identity())
    )
    assert scores.argmax(dim=1).tolist() == labels.tolist() == [0, 1]


def test_a_language_models_tokens_give_its_own_loss():
    model, labels = gpt(), IDS.masked_fill(MASK == 0, -100)
    expected = model(IDS, attention_mask=MASK, labels=labels).loss
    shifted = torch.cat([labels[:, 1:], torch.full((2, 1), -100)], dim=1)
    for batch in (
        {"input_ids": IDS, "attention_mask": MASK, "labels": labels},
        (IDS, MASK, labels),
        (IDS, MASK, shifted),
    ):
        assert torch.allclose(
            nn.functional.cross_entropy(*scores_and_labels(model, read_batch(batch, model))), expected
        )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ((X, Y[:3]), "5 inputs but 3 labels"),
        ({"input": X}, "no labels"),
        ({"input": X, "mask": X, "labels": Y}, "mask"),
        (TensorDataset(X, Y), "DataLoader"),
        ((X, torch.eye(3)[Y]), "one class number"),
        ((X, Y / 2), "fractions"),
        ((X, Y + 7, Y), "3 items"),
    ],
)
def test_what_cannot_be_read_is_named(source, words):
    model = nn.Linear(4, 3)
    with pytest.raises(UserError, match=words):
        [scores_and_labels(model, batch) for batch in read_batches(source, model)]


def test_a_mask_is_never_taken_for_labels_and_dropped():
    with pytest.raises(UserError, match="attention mask or labels"):
        list(read_batches((IDS, MASK), gpt(), require_labels=False))
