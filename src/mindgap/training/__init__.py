"""Training with Lightning: the strategies (LightningModules), the data module and the callbacks."""
