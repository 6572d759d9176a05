"""A benchmark of the hybrid units: images pass through each pair of spike encoder and decoder, then a classifier."""
