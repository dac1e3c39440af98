import torch

from mutkern import launch

THREADS = 128


def kernel(student, teacher, temperature):
    student, teacher = student.contiguous(), teacher.contiguous()
    M, V = student.shape
    loss = torch.empty(M, dtype=torch.float32, device=student.device)
    dstudent = torch.empty((M, V), dtype=torch.float32, device=student.device)
    args = (student, teacher, temperature, loss, dstudent, V)
    launch("kernels.cu", f"kl_divergence<{THREADS}>", M, THREADS, *args)
    return loss, dstudent
