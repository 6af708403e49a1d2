import ctypes
import platform

from pytorch_lightning import Callback, LightningModule, Trainer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MIB = 1024**2


class MemoryReuse(Callback):
    """Makes glibc keep freed memory for the next step while training on a CPU. Every method has one.

    glibc hands each large tensor back to the kernel, and faulting its pages in again can take half of a step.

    Args:
        enabled: False leaves the allocator alone.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self._active = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._active = self.enabled and pl_module.device.type == "cpu" and platform.libc_ver()[0] == "glibc"
        if self._active:
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, 2047 * _MIB)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active:
            self._active = False
            libc = ctypes.CDLL(None)
            # The values at which glibc's own tuning settles in a process with large tensors.
            libc.mallopt(_M_MMAP_MAX, 65536)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
            libc.malloc_trim(0)
