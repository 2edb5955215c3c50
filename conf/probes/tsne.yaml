# Draws t-SNE plots of the features before a switch, after one update and at the task's end. It also measures how often
# an example's nearest neighbour has the same label.

tsne:
  _target_: mindgap.training.probes.TSNEProbe
  _partial_: true
  rows: 500  # The number of examples that are plotted.
