"""Code that was written for a GPU and without mutkern in mind: a library, or a benchmark's solution."""
