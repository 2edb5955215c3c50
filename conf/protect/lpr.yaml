# Applies a low-rank LPR to each linear layer's and convolution's change after the optimizer's step, so that Adam cannot
# undo the damping.

rank: 64  # The number of leading directions of a layer's inputs that are damped.
omega: 1  # The strength ω of the damping.
gain: 4  # The factor by which the damped layers' changes are multiplied.
new_class_gain: 8  # A further factor for the weight vectors of new classes in the head.
