"""Faster forms of torch's primitives, with their signatures. None restates a formula of the model's.

They are applied from outside, and only to modules that are unmodified.
"""
