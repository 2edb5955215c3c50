# No protections.

{}
