# @package _global_
# The original online LPR, which preconditions every layer by its inputs on the replay memory (Yoo et al. 2024).

omega0: 4  # The strength ω₀, before it is divided by the number of inputs.
refresh: 30  # The number of updates after which P is computed again.
precondition:
  _target_: mindgap.methods.lpr.transforms.OnlineLPR
  omega0: ${omega0}
  refresh: ${refresh}
  beta: 2  # The exponent β of a convolution's number of positions m, in ω = ω₀ / (n · m^β).
