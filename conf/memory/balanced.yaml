# Keeps equally many examples of each class (Chrysakis and Moens 2020).

_target_: mindgap.methods.memory.Balanced
