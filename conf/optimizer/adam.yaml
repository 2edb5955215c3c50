# torch's Adam.

_target_: torch.optim.Adam
_partial_: true
weight_decay: 0  # The weight decay, which is added to the gradient.
