"""The papers' own tables, beside their published figures."""
