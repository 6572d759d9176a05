"""Recipes, batches, losses, checkpoints, and the training loop on Lightning."""
