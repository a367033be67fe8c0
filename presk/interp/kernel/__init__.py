"""The interpreter of Kernel: the bits of machine code, from NumPy, with every access checked."""

from presk.interp.kernel.executable import InterpretedExecutable
from presk.interp.kernel.memory import KernelFault
from presk.interp.kernel.translation import translate

__all__ = ["InterpretedExecutable", "KernelFault", "translate"]
