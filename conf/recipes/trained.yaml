# `steady` for a pretrained or loaded model.
# Each case that holds applies, in this order, and what you set wins over all. config/recipes.py defines the cases.
always:
  - stream=replay
  - loss=ce  # smoothing would move a model that was trained without it
  - precondition=none
  - protect=all
  - average_decay=auto
cosine_head: [loss=balanced]
adam: [optimizer=adamw, lr=0.0004]
adam_small_network: [lr=0.002]
adam_head_only: [lr=0.02]
