"""`argonne check`: its command and its workers."""

from argonne.check.command import main

__all__ = ["main"]
