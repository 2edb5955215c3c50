"""Listing image files with their labels, without opening any image.

`tree` finds the files. `folders` reads labels from folders' names and `lists` from tables. `rows` says which wins.
`splits` finds a split that lies beside the labels."""
