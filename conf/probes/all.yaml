# All three built-in probes.

defaults:
  - cka
  - tsne
  - norms
