"""Other benchmarks' problems and solutions. They are converted to a corpus, which is kept in the cache."""
