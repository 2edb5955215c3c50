rank: 64
omega: 1
gain: 4
