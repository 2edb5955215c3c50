"""Working out the class, split and task of each of the user's image files, without opening any image.

In goes `data.path`, which is a folder of images or a *list*: a table such as a CSV file that names images. Out comes
an `ImageEntry(path, label, split, task)` for each image. `examples.list_examples` is the entry point.

For a folder, the steps are:

1. Walk it, and note the images and other files in each subfolder (`tree`).
2. Decide what each subfolder's name means (`folder_names`), and which level of folders has the classes and which the
   tasks (`folders`). `train/week1/cat/1.jpg` becomes the label "cat", the split "train" and the task "week1".
3. Read any lists in it (`lists`). That means finding the role of each column (`columns`), and the file that each row
   names (`finder`).
4. Choose between the folders' names and the lists as the source of the labels (`label_source`).
5. Look for files that give a split or tasks, such as `train.txt` and `test.txt` (`split_files`), and apply them
   (`splits`).

For a list, step 3 gives the labels, and `list_splits` looks for its split.

The many rules follow the layouts of public data sets, and share one principle. Data that can be understood in only
one way are read, with a notice of anything that was inferred or skipped. Data that can be understood in two ways are
refused, with an error that says how to settle the matter, because wrong labels would spoil results unnoticed.
"""
