synaptic:
  _target_: synaptic.SynapticIntelligence
  strength: 0.1
  damping: 0.1
