# Adapts `angular` and `aar` to the MLP, which needs other values than the ResNet for what the AAR paper leaves open.
#
# Each case that holds applies, in this order, and what you set wins. src/mindgap/config/recipes.py defines the cases.

mlp: [scale=3, s_min=2, s_max=4, class_weight_length=3]
mlp_new_classes: [lr=0.01]
