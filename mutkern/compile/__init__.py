"""From CUDA or Triton source to PTX. Neither compiler needs a GPU."""
