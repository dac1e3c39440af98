"""The kinds of subject: a corpus of declared problems, and a library."""
