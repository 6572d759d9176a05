"""Convert output spikes to predictions: the exported head, box decoding and non-maximum suppression."""
