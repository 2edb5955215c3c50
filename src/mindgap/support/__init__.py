"""General helpers that the rest of mindgap builds on: errors, console output, files and reading tables."""
