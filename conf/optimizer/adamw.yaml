# torch's AdamW.

_target_: torch.optim.AdamW
_partial_: true
weight_decay: 0.01  # The decoupled weight decay.
