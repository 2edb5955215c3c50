# No probes.

{}
