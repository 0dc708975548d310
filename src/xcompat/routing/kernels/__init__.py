"""Replacement kernels: plain functions of tensors that change no state in torch."""
