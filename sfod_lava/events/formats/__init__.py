"""One module for each file format of event recordings."""
