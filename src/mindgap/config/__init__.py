"""Turns the files in conf/ and a user's overrides into validated settings. Only this package imports Hydra.

These words are used throughout:

- An *override* is one `key=value` argument, such as `lr=0.5` or `strategy=lpr`.
- A *group* is a folder in conf/, such as `loss`, and an *option* is one of its files, such as `ce`.
- A *component* is the object that an option describes by its `_target_`, such as the loss function.
- A *recipe* is a file in conf/recipes/ that adapts a strategy to the model and the benchmark. The overrides that it
  contributes to a run are the run's *presets*.

Start reading at composer.py, which does the work, and at settings.py, which declares every setting.
"""
