ewc:
  _target_: mindgap.methods.baselines.ewc.EWC
  strength: 100  # λ
  rows: 1000  # of each task, for the Fisher information
