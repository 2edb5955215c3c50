defaults:
  - submitit_slurm

timeout_min: 240
cpus_per_task: 2
max_num_timeout: 100  # a job that runs out of time is requeued, and resumes
mem_gb: 8
gpus_per_node: ${gpus_for:${accelerator}}  # 1 with accelerator=cuda
