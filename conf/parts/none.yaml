# No parts.

{}
