"""Tables, statistical tests, verdicts and figures from finished runs. Nothing in this package imports torch.

A report is made in four steps:

1. `runs` finds the runs and reads them. `logs` reads accuracies that were logged by other tools.
2. `grouping` pools runs that differ only in their seed into *run groups*, and puts the run groups that share data,
   tasks and evaluation schedule into one *comparison group*. `chains` finds the chains made by `mindgap update`.
3. `contents` collects the tables, notes and verdicts, and `plots` draws the figures.
4. `write` lays them out as a page, which `render` turns into HTML, Markdown, LaTeX or terminal text.
"""
