"""Trainable torch models on SLAYER blocks. This file imports no submodule, because only some of them need torch."""
