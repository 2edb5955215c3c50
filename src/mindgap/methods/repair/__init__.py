"""Undoing forgetting after training, without labels.

There are two teachers: the old model on old examples, and the updated model on new examples. A repair looks for one set
of weights that predicts as each teacher does on that teacher's examples. `proximal` gets close to those weights in
closed form, and `distillation` refines them with a few gradient steps.
"""
