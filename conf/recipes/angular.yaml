# `angular` and `aar`: values for what the AAR paper leaves open, where a model needs others than the ResNet's.
# Each case that holds applies, in this order, and what you set wins over all. config/recipes.py defines the cases.
mlp: [scale=3, s_min=2, s_max=4, class_weight_length=3]
mlp_new_classes: [lr=0.01]
