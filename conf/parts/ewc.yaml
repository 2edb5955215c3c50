ewc:
  _target_: mindgap.methods.baselines.ewc.EWC
  strength: 10  # λ. Training diverges where lr · λ · F exceeds 2.
  rows: 1000  # of each task, for the Fisher information
