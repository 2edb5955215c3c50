# Predicts the nearest class mean of the memory's features. The means are computed again for each evaluation.

ncm:
  _target_: mindgap.methods.readouts.NearestClassMean
  # Whether features and class means are scaled to length 1 first. `false` gives the AAR paper's equation.
  normalize: true
