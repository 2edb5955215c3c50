# Adapts `steady` to a pretrained or loaded model.
#
# Each case that holds applies, in this order, and what you set wins. src/mindgap/config/recipes.py defines the cases.

always:  # The loss is `ce` because label smoothing would move a model that was trained without it.
  - stream=replay
  - loss=ce
  - precondition=none
  - protect=all
  - average_decay=auto
cosine_head: [loss=balanced]
adam: [optimizer=adamw, lr=0.0004]
adam_small_network: [lr=0.002]
adam_head_only: [lr=0.02]
