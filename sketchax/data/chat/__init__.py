"""Conversations: parsing them, rendering them with a chat template, and splitting them by dialogue."""
