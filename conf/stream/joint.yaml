# In task k, a batch holds k · `batch_size` examples from all the data of tasks 1 to k. Where tasks add classes, it
# holds as many examples as a batch of `replay`.

_target_: mindgap.methods.streams.joint
_partial_: true
