"""Layerwise Proximal Replay (LPR; Yoo et al. 2024), which damps the updates that would change old outputs.

A layer is seen as a linear map with a weight matrix of shape (outputs, d). The modules here use these symbols:

- Z, of shape (n, d), holds the layer's inputs on the replay memory. A linear layer has a row for each example, and a
  convolution has one for each image patch.
- ω ≥ 0 is the strength of the damping. With 0, the optimizer is left as it is.
- P = (I + ω ZᵀZ)⁻¹, of shape (d, d), is the layer's preconditioner.
- Δ, of the weight's shape, is the optimizer's update. LPR replaces it by ΔP, which changes the layer's outputs on the
  memory less.

A grouped convolution or a BatchNorm layer is several independent maps, so Z and P have a leading axis of groups.

`dense` stores all of P, as the papers do, with the help of `matrix`. `transforms` and `adaptive` connect it to the
trainer. `low_rank` approximates P, for the protections of large models.
"""
