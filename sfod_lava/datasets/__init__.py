"""Labelled data sets of event recordings, images and video: layouts, labels and splits. It does not import torch."""
