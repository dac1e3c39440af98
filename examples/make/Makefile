NVCC ?= nvcc
NVCCFLAGS ?= -O2 -arch=sm_80

check: check.cu row_mean.cu row_mean.h reduce.cuh
	$(NVCC) $(NVCCFLAGS) check.cu row_mean.cu -o $@
