"""GEMM and whole layer stacks for CPUs: the C code in csrc/, and the bindings to csrc/boundary.h.

A pass over a few tokens is hundreds of small operators, and calling them from Python takes about
as long as reading the weights. So in C a whole stack of layers is one call. The C code is optional,
and the tests compare it with PyTorch.
"""
