lwf:
  _target_: mindgap.methods.baselines.lwf.LwF
  strength: 1  # λ
  temperature: 2
