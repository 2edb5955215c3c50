# Muon, which makes each weight matrix's step nearly orthogonal (Jordan et al. 2024). Biases and norms take the plain
# step.

_target_: mindgap.methods.muon.Muon
_partial_: true
matrix_rate: 0.2  # The learning rate of the weight matrices, as a multiple of `lr`.
momentum: 0.8  # The factor of Nesterov momentum.
weight_decay: 0.02  # The weight decay of the weight matrices.
# If set, a tenth of each step is taken at once, and the rest over about this many updates, in which much of the noise
# cancels.
spread: null
