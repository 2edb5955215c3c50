"""The networks that mindgap trains: those of the papers, models from elsewhere, and the loading of their weights."""
