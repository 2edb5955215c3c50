# A multilayer perceptron.

_target_: mindgap.models.networks.MLP
hidden: [400, 400]  # The width of each hidden layer.
