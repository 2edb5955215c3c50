"""`mindgap explain`: repeat a run's training after one switch between tasks, and show why accuracy dropped."""
