"""The methods that others are compared with. Each uses only what a user's `Part` can."""
