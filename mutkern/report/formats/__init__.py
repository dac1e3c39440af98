"""The output formats. Each escapes the text that comes from a source file, a name or a checker."""
