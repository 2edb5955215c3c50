defaults:
  - statistics
  - distillation
  - margin
  - lpr
  - limit
