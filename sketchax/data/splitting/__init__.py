"""Splitting a corpus into training and held-out text, and measuring their overlap."""
