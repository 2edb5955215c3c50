"""Which of a model's layers LPR preconditions, and what becomes of the others."""

from collections import defaultdict

from torch import nn

SUPPORTED = (nn.Linear, nn.Conv2d, nn.BatchNorm2d)
MAX_INPUTS = 8192  # of one output. P grows with its square, and takes 0.8 GB at this size.
PLAIN = "leaves the plain gradient to"


def find_layers(model: nn.Module, excluded: set[str]) -> tuple[dict[str, nn.Module], dict[str, list[str]]]:
    """The layers by name; and for each thing that the user should know, the layers that it is true of."""
    trainable = {
        name: (module, own)
        for name, module in model.named_modules()
        if (own := {key: p for key, p in module.named_parameters(recurse=False) if p.requires_grad})
    }
    owners: dict[int, str] = {}  # a weight that two layers share must not be preconditioned twice
    for name, (module, own) in trainable.items():
        if name not in excluded and _is_supported(module, own) and own["weight"][0].numel() <= MAX_INPUTS:
            owners.setdefault(id(own["weight"]), name)
    layers, problems = {}, defaultdict(list)
    for name, (module, own) in trainable.items():
        label, owner = f"{name or 'the model itself'} ({type(module).__name__})", owners.get(id(own.get("weight")))
        if owner == name:
            layers[name] = module
        elif owner is not None:
            problems["preconditions a tied weight by one layer's inputs alone"].append(f"{label} by those of {owner}")
        elif name not in excluded:
            why = f"with more than {MAX_INPUTS} inputs" if _is_supported(module, own) else "that it cannot handle"
            problems[f"{PLAIN} layers {why}"].append(label)
    return layers, problems


def _is_supported(module: nn.Module, trainable: dict[str, nn.Parameter]) -> bool:
    return isinstance(module, SUPPORTED) and "weight" in trainable
