"""Metrics and evaluation results."""
