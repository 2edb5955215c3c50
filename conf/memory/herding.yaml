# At the end of each task, keeps those examples of each class whose mean feature is closest to that of the class
# (Rebuffi et al. 2017).

_target_: mindgap.methods.chosen_memory.Herding
