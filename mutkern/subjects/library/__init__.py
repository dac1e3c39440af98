"""A library as the subject. The tests' calls are the legal inputs, and the original is the reference."""
