# `steady` for a built-in ResNet that sees each row once.
# Each case that holds applies, in this order, and what you set wins over all. config/recipes.py defines the cases.
always:
  - stream=replay
  - optimizer=muon
  - optimizer.spread=30
  - parts=[teacher]
  - precondition=none
  - schedule=constant
  - average_decay=0.985
small_batches:  # the same spans, counted in rows
  - optimizer.spread=100
  - parts.teacher.decay=0.997
  - average_decay=0.995
cosine_head: [loss=adjusted]
