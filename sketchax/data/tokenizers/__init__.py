"""Tokenizers, and the ways to train or load one."""
