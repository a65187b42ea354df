"""Triton kernels and their launchers. They import only torch and Triton, and each has a twin in plain torch."""
