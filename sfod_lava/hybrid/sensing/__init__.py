"""The hybrid sensing network: an object tracker that runs an ANN on frames and an SNN on the events between them."""
