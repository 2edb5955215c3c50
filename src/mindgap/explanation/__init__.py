"""`mindgap explain`: repeat the updates after one task switch, and show why accuracy dropped."""
