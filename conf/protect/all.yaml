# All four protections.

defaults:
  - statistics
  - distillation
  - lpr
  - limit
