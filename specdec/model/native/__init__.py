"""Optional kernels in C for x86 CPUs. Everything here has a PyTorch twin that it is tested against.

A pass over a few tokens is hundreds of small operators, and calling them from Python takes about
as long as reading the weights. So a whole stack of layers is one call.
"""
