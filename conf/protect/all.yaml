defaults:
  - statistics
  - distillation
  - lpr
  - limit
