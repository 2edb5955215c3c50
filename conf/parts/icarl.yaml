# iCaRL's distillation, which takes the old classes' targets in `loss=sigmoid` from the model at the latest switch
# (Rebuffi et al. 2017).

icarl:
  _target_: mindgap.methods.baselines.icarl.ICaRLDistillation
