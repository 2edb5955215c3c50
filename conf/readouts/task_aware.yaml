# Task-incremental evaluation: the head of the live network chooses only among the classes of the example's own task.

task_aware:
  _target_: mindgap.methods.readouts.Readout
  task_aware: true  # Whether the read-out is told each test example's task. Any read-out takes this argument.
