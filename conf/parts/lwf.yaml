# Learning without forgetting, which adds the KL divergence from the model at the latest switch, over the earlier
# classes and on the incoming examples (Li and Hoiem 2017).

lwf:
  _target_: mindgap.methods.baselines.lwf.LwF
  strength: 1  # The weight of the divergence.
  temperature: 2  # The temperature that softens both distributions.
