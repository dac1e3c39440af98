"""The engine. It runs any kind of checker on the variants of any kind of subject."""
