"""`mindgap export`: write a finished model as one file for serving."""
