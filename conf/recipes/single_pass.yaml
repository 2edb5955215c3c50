# Adapts `steady` to a built-in ResNet that sees each example once.
#
# Each case that holds applies, in this order, and what you set wins. src/mindgap/config/recipes.py defines the cases.

always:
  - stream=replay
  - optimizer=muon
  - precondition=none
  - schedule=constant
  - average_decay=0.99
cosine_head: [loss=balanced]
small_batches:  # These steady the live network. With larger batches, they lower the served network's accuracy.
  - optimizer.spread=100
  - parts=[teacher]
  - parts.teacher.decay=0.997
  - average_decay=0.995
small_batches_cosine_head: [loss=adjusted]
