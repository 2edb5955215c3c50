"""The papers' networks, other people's models, and their checkpoints."""
