rank: 64
omega: 1
gain: 4
new_class_gain: 8
