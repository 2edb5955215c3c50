_target_: mindgap.methods.muon.Muon
_partial_: true
matrix_rate: 0.2  # times lr
momentum: 0.8
weight_decay: 0.02
spread: null  # take most of each step over about so many updates
