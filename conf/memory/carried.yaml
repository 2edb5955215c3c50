# Keeps the examples of the tasks that have 0 steps, with a tenth as much room beside them for new examples. `mindgap
# update` uses it.

_target_: mindgap.methods.memory.Carried
