adapter:
  _target_: adapter.Adapter
  rank: 64
