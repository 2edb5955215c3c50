# @package _global_
# LPR as the text of the thesis describes it (Hage 2025). It preconditions all layers but the head, and computes P at
# each switch.

omega: 0.01  # The strength ω.
precondition:
  _target_: mindgap.methods.lpr.transforms.TaskwiseLPR
  omega: ${omega}
  rows: 500  # The number of examples of each finished task that make up Z.
