"""The protections, which preserve a trained model's predictions on the memory while it learns something new.

There are four: frozen BatchNorm statistics, distillation, low-rank LPR, and a limit on each step. `strategy=steady` and
`Stabilizer` both use them. The *deployed* model is the model as it was when the current task began.
"""
