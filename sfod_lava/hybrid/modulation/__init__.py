"""The hybrid modulation network: an ANN gates the neurons of an SNN that learns tasks sequentially."""
