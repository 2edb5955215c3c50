# Your own classifier, chosen as `model._target_=package.Class`, with its arguments as `+model.key=value`.

_target_: ???
