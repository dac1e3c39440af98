"""Projects that nvcc builds: their one build in a copy, and the device code of their mutants."""
