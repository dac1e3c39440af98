"""The code that runs inside a checker's own process, for checkers that launch kernels by themselves."""
