"""What keeps a deployed model's answers while it learns. `strategy=steady` and `Stabilizer` both use it."""
