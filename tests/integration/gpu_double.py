"""Puts the driver's double, and host memory, in the place of torch.cuda.

All of latentd but latentd/_cuda.py then runs as it would on a GPU, with copies that come late. That
shows the order of its calls, and nothing of a GPU.
"""

import ctypes as c
import os
import weakref

import torch

from latentd import _cuda

VARIABLE = "LATENTD_TEST_DOUBLE"
"""The path of the double's libcuda.so.1, for a process that is to use it."""


class Driver:
    def __init__(self, path):
        self.library = c.CDLL(path)
        self.refuses_to_pin = c.c_bool.in_dll(self.library, "double_controls")

    def _call(self, name, *arguments):
        address = c.c_void_p()
        self.library.cuGetProcAddress(name.encode(), c.byref(address), 11030, c.c_uint64(1))
        assert c.CFUNCTYPE(c.c_int, *[c.c_void_p] * len(arguments))(address.value)(*arguments) == 0

    def call(self, name, *arguments):
        context = c.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", c.byref(context), 0)
        self._call("cuCtxPushCurrent", context)
        self._call(name, *arguments)
        self._call("cuCtxPopCurrent", c.byref(context))
        self._call("cuDevicePrimaryCtxRelease", 0)


class Late:
    """An event that is over only at the second look."""

    def __init__(self, work=lambda: None):
        self.work, self.looks = work, 0

    def query(self):
        self.looks += 1
        return self.looks > 1

    def synchronize(self):
        self.work()


class OnGpu(torch.Tensor):
    pass


def install():
    """Gives the driver, whose `downloads` counts those that have not been waited for."""
    driver = Driver(os.environ[VARIABLE])
    side = c.c_void_p()
    driver.call("cuStreamCreate", c.byref(side), 1)
    driver.downloads = 0

    def free(memory):
        """As PyTorch's allocator does, this keeps memory until the copy stream is done with it."""
        driver.call("cuStreamSynchronize", side)

    class Device:
        index, target, copy_stream = 0, torch.device("cpu"), side.value

        def __init__(self, target):
            self.held = []
            weakref.finalize(self, free, self.held)

        def current_stream(self):
            return 0

        def empty(self, count, dtype):
            self.held.append(
                torch.full((count * dtype.itemsize,), 0xDB, dtype=torch.uint8).view(dtype)
            )
            return self.held[-1]

        def adopt(self, tensors):
            """The host stands for the consumer, so it runs only what that stream waits for."""
            driver.call("cuStreamSynchronize", None)

        def mark(self):
            return Late()

    def start_download(tensor):
        snapshot = tensor.as_subclass(torch.Tensor).detach().clone()
        host = torch.zeros_like(snapshot)
        driver.downloads += 1

        def arrive():
            host.copy_(snapshot)
            driver.downloads -= 1

        return host, Late(arrive)

    _cuda.Device, _cuda.start_download = Device, start_download
    _cuda.is_on_gpu = lambda value: isinstance(value, OnGpu)
    weakref.finalize(driver, Driver(os.environ[VARIABLE]).call, "cuStreamDestroy", side)
    return driver
