"""Times every command and public function of mindgap beside a reference. Run it with `make bench`."""
