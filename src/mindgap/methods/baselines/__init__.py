"""Published methods to compare with. Each is a `Part`, and uses the same hooks as a plugin of your own."""
