"""Callbacks that add a Watcher and a Stabilizer to Lightning's and Hugging Face's trainers."""
