"""Releases of CUDA, and the one that this machine's driver is for."""

import ctypes

Release = tuple[int, int]  # the major and the minor version

OLDEST_DRIVER = (12, 3)  # cuda-bindings 13 calls this release's cuStreamGetCaptureInfo
OLDEST_DRIVERS_NUMBER = 545  # as nvidia-smi shows it


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


def driver_release() -> Release | None:
    """None if there is no driver. Asking does not start the driver, and needs no GPU."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed or not version.value else divmod(version.value // 10, 100)
