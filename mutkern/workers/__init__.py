"""Worker processes. Checkers and kernels run only there, so nothing they do can hurt the controller."""
