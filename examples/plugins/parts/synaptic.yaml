synaptic:
  _target_: synaptic.SynapticIntelligence
  strength: 1
  damping: 0.1
