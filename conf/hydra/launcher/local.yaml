# Runs a sweep's jobs on this machine with joblib, which divides the threads among its workers.

defaults:
  - joblib

n_jobs: ${workers:}  # The number of jobs that run at once. By default it is the number of CPUs, up to 4.
batch_size: 1  # The number of jobs that a worker takes at a time.
pre_dispatch: n_jobs  # The number of jobs that are handed out in advance.
