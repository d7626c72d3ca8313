"""Kernels. A named subclass of ``Kernel`` in any module of this package is found automatically."""

from sage_svm.kernels.base import Kernel, create_kernel, find_kernel_classes

__all__ = ["Kernel", "create_kernel", "find_kernel_classes"]
