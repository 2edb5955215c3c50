# Adapts `steady` to a network that starts untrained.
#
# Each case that holds applies, in this order, and what you set wins. src/mindgap/config/recipes.py defines the cases.

same_classes: [stream=joint]
cosine_head: [loss=balanced]
mlp: [precondition.rows=1000]  # An image gives a convolution many rows of Z, but a linear layer only one.
mlp_new_classes: ['parts=[teacher]']  # The teacher made no clear difference to a ResNet.
mlp_same_classes_sgd: [lr=1, omega=10]
