"""Tokenized data on disk: writing it, checking it, reading it, and finding repeated text in it."""
