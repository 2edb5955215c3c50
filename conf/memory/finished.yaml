# Like `balanced`, but a task's examples enter only when the task ends (De Lange et al. 2023).

_target_: mindgap.methods.memory.Finished
