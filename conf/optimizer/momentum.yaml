# SGD with momentum.

_target_: torch.optim.SGD
_partial_: true
momentum: 0.9  # The momentum factor.
weight_decay: 0  # The weight decay.
