"""The report's figures. They have no titles, so that they can go into a paper under its own captions."""
