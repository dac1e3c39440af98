"""The `mutkern` command. It parses arguments, calls the API and prints; nothing else happens here."""

from mutkern.cli.commands import main

__all__ = ["main"]
