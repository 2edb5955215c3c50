import warnings

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

from mindgap import LPR, LPRWarning
from mindgap.methods.lpr.matrix import Preconditioner


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    return model, torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(16, 4)


def is_preconditioned(layer, rows, loss, optimizer):
    layer.weight.grad = None
    loss.backward()
    rows = rows.detach().flatten(0, -2)
    expected = layer.weight.grad @ torch.linalg.inv(torch.eye(rows.shape[1]) + rows.T @ rows)
    optimizer.step()
    return bool((layer.weight.grad - expected).norm() < 1e-3 * expected.norm())


@pytest.mark.filterwarnings("error::mindgap.LPRWarning")
def test_a_compiled_model():
    inner, optimizer, x = mlp()
    model = torch.compile(inner, backend="eager")
    lpr = LPR(model, optimizer, 1)
    for memory in torch.randn(2, 16, 4):
        with torch.no_grad():
            model.eval()(x)
        lpr.refresh(memory)
        assert is_preconditioned(inner[0], memory, model.train()(x).square().sum(), optimizer)


@pytest.mark.filterwarnings("error::mindgap.LPRWarning")
@pytest.mark.parametrize("refreshed_after", [False, True])
def test_a_wider_head(refreshed_after):
    model, optimizer, x = mlp()
    lpr = LPR(model, optimizer, 1)
    lpr.refresh(x)
    model[2] = nn.Linear(8, 5)
    if refreshed_after:
        lpr.refresh(x)
    assert is_preconditioned(model[2], model[:2](x), model(x + 1).square().sum(), optimizer)


def test_the_head_that_replaces_an_excluded_one_is_excluded():
    model, optimizer, x = mlp()
    lpr = LPR(model, optimizer, 1, exclude=[model[2]])
    model[2] = nn.Linear(8, 5)
    lpr.refresh(x)
    assert set(lpr.state_dict()) == {"0"}


def test_an_unfrozen_layer_waits_for_the_next_refresh_and_says_so():
    model, optimizer, x = mlp()
    model[0].requires_grad_(False)
    lpr = LPR(model, optimizer, 1)
    lpr.refresh(x)
    model.requires_grad_(True)
    with pytest.warns(LPRWarning, match="until the next refresh: 0$") as said:
        assert not is_preconditioned(model[0], x, model(x).square().sum(), optimizer)
    assert said[0].filename == __file__
    lpr.refresh(x)
    assert is_preconditioned(model[0], x, model(x).square().sum(), optimizer)


def test_an_optimizer_that_accelerate_has_wrapped():
    model, optimizer, x = mlp()
    model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, optimizer)
    LPR(model, optimizer, 1).refresh(x)
    assert is_preconditioned(model[0], x, model(x + 1).square().sum(), optimizer)


def test_the_warning_on_tied_weights_is_true():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight, tokens = model[0].weight, torch.arange(5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with pytest.warns(LPRWarning, match=r"tied weight .*: 0 \(Embedding\) by those of 1") as said:
        LPR(model, optimizer, 1).refresh(tokens)
    assert len(said) == 1
    assert is_preconditioned(model[0], model[0](tokens), model(tokens).square().sum(), optimizer)


@pytest.mark.parametrize("form", ["mapping", "tuple"])
def test_lora_on_a_transformer_sees_the_mask(form):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=9, initializer_range=1.0, **sizes)
    )
    model = peft.get_peft_model(bert, peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False)).eval()
    ids, labels = torch.randint(9, (6, 5)), torch.randint(2, (6,))
    batch = {"input_ids": ids, "attention_mask": torch.ones(6, 5).tril().long(), "labels": labels}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LPRWarning)
        LPR(model, optimizer, 1).refresh([batch if form == "mapping" else tuple(batch.values())])
    output = model(**batch, output_hidden_states=True)
    adapter = bert.bert.encoder.layer[1].attention.self.value.lora_A["default"]
    assert is_preconditioned(adapter, output.hidden_states[1], output.loss, optimizer)


@pytest.mark.parametrize(("omega", "safe"), [(0.01, True), (1e4, False)])
def test_fp32_is_taken_unchecked_only_where_no_gradient_can_cancel(omega, safe):
    rows = torch.rand(10, 30).double()
    inverse = Preconditioner(torch.linalg.inv(torch.eye(30) + omega * rows.T @ rows)[None], torch.device("cpu"))
    exact = rows.float().double() @ inverse.exact[0]
    assert inverse.is_safe_for_any_gradient() == safe
    assert ((rows.float() @ inverse.rounded[0] - exact).norm() < 1e-4 * exact.norm()) == safe
