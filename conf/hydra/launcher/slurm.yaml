# Submits each of a sweep's jobs to Slurm. The folders and the data must be shared by the nodes.

defaults:
  - submitit_slurm

timeout_min: 240  # The time limit of a job, in minutes.
cpus_per_task: 2  # The number of CPUs of a job.
max_num_timeout: 100  # How often a job that runs out of time is requeued. It resumes from its checkpoint.
mem_gb: 8  # The memory of a job, in GB.
# The number of GPUs of a job. By default it is 1 with `accelerator=cuda` or `gpu`, and otherwise none.
gpus_per_node: ${gpus_for:${accelerator}}
