"""Lava executes every file beside a Process to find its models, so this directory contains only processes."""
