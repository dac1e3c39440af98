"""Worker processes. Checkers and kernels run only there, so they cannot crash the controller.

The controller is the process that the user started. It hands jobs to a Pool, which is local or on Ray.
"""
