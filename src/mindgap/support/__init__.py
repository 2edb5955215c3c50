"""What any program needs: errors, the console, files."""
