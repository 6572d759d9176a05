"""Presentation of results: tables, the HTML report, figures, video and prediction files."""
