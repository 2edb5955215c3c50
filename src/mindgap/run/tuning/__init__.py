"""`mindgap tune`: search each method's settings with the same budget, and then test the winners."""
