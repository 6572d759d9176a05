"""One interface for every kind of network: its input windows, predictions, scores and output files."""
