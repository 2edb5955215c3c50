# `steady` for a built-in ResNet that sees each row once.
# Each case that holds applies, in this order, and what you set wins over all. config/recipes.py defines the cases.
always:
  - stream=replay
  - optimizer=muon
  - precondition=none
  - schedule=constant
  - average_decay=0.99
cosine_head: [loss=balanced]
# These steady the live network. With larger batches they cost the served one accuracy.
small_batches:
  - optimizer.spread=100
  - parts=[teacher]
  - parts.teacher.decay=0.997
  - average_decay=0.995
small_batches_cosine_head: [loss=adjusted]
