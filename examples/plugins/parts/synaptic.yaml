# `_target_` is MODULE.CLASS, and the other keys are the class's arguments. Change one with parts.synaptic.strength=1.
synaptic:
  _target_: synaptic.SynapticIntelligence
  strength: 0.1
  damping: 0.1
