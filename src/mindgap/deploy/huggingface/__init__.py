"""`compare` and `repair` for causal language models and text classifiers of Hugging Face's transformers.

`sources` finds the models, `loading` loads them, and `texts` reads the data. `language` and `classifier` each turn
their kind of model's outputs into the gate's evidence. `compare` and `repair` are the two commands.
"""
