# Measures each layer's linear CKA with itself just before the switch, where 1 means unchanged.

cka:
  _target_: mindgap.training.probes.CKAProbe
  _partial_: true
  rows: 256  # The number of examples from the memory that are compared.
