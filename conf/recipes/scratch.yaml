# `steady` for a network that starts untrained.
# Each case that holds applies, in this order, and what you set wins over all. config/recipes.py defines the cases.
same_classes: [stream=joint]
cosine_head: [loss=balanced]
mlp: [precondition.rows=1000]  # an image gives a convolution many rows of Z, and a linear layer only one
mlp_new_classes: ['parts=[teacher]']  # it made no clear difference to a ResNet
mlp_same_classes_sgd: [lr=1, omega=10]
