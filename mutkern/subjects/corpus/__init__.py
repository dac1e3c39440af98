"""A corpus as the subject. Its problems declare a legal domain and a reference."""
