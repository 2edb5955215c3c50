# Adds the mean squared difference from the deployed model's logits, on examples from the memory.

distillation: 0.3  # The weight of the difference in the loss. It is five times as large when there are new classes.
