"""Puts two GPUs of the driver's double, and host memory, under latentd/_tensors/_cuda.py.

All of latentd then runs as it would on a GPU, with copies that come late, and so do PyTorch's own
`torch.cuda.device` and `torch.cuda.stream`. What those call in C++ is modelled here. That shows the
order of the calls and which device is current for each, and nothing of a GPU.
"""

import atexit
import contextlib
import ctypes as c
import os
import weakref
from types import SimpleNamespace

import torch

from latentd._tensors import _cuda

VARIABLE = "LATENTD_TEST_DOUBLE"
"""The path of the double's libcuda.so.1, for a process that is to use it."""
DEVICES = 2


class Controls(c.Structure):
    _fields_ = [
        ("refuses_to_pin", c.c_bool),
        ("loses_peer", c.c_bool),
        ("held", c.c_void_p),
        ("copy_delay_ms", c.c_uint),
    ]


class Runtime:
    """The CUDA 12 runtime, and the rules by which c10/cuda/CUDAFunctions.cpp selects a device."""

    def __init__(self, path):
        self.library = c.CDLL(path)
        self.controls = Controls.in_dll(self.library, "double_controls")
        self.contexts, self.streams, self.memory = {}, {}, []
        self.postponed = None
        """A device that counts as current, but was not selected as that would make its context."""
        self.downloads = 0
        """Those that the host has not waited for."""

    def attempt(self, name, *arguments):
        address = c.c_void_p()
        self.library.cuGetProcAddress(name.encode(), c.byref(address), 11030, c.c_uint64(1))
        return c.CFUNCTYPE(c.c_int, *[c.c_void_p] * len(arguments))(address.value)(*arguments)

    def call(self, name, *arguments):
        assert self.attempt(name, *arguments) == 0

    def make(self, name, *arguments):
        handle = c.c_void_p()
        self.call(name, c.byref(handle), *arguments)
        return handle.value

    @contextlib.contextmanager
    def inside(self, index):
        """For calls that neither need nor change the current device."""
        self.call("cuCtxPushCurrent", self.make("cuDevicePrimaryCtxRetain", index))
        yield
        self.make("cuCtxPopCurrent")
        self.call("cuDevicePrimaryCtxRelease", index)

    def destroy(self, index, name, handle):
        with self.inside(index):
            self.call(name, handle)

    def has_context(self, index):
        active = c.c_int()
        self.call("cuDevicePrimaryCtxGetState", index, c.byref(c.c_uint()), c.byref(active))
        return bool(active)

    def selected(self):
        index = c.c_int()
        self.attempt("cuCtxGetDevice", c.byref(index))
        return index.value

    def current_device(self):
        return self.selected() if self.postponed is None else self.postponed

    def exchange_device(self, index):
        before, self.postponed = self.current_device(), None
        if index not in self.contexts:
            self.contexts[index] = self.make("cuDevicePrimaryCtxRetain", index)
        self.call("cuCtxSetCurrent", self.contexts[index])
        return before

    def maybe_exchange_device(self, index):
        before = self.selected()
        if index != before and self.has_context(index):
            self.exchange_device(index)
        elif index != before:
            self.postponed = index
        return before

    def index_of(self, device, optional=True):
        return self.current_device() if device is None else getattr(device, "index", device)

    def current_stream(self, device=None):
        index = self.index_of(device)
        return self.streams.get(index) or Stream(index, default=True)

    def set_stream(self, stream):
        if stream.device.index != self.current_device():
            self.exchange_device(stream.device.index)
        self.streams[stream.device.index] = stream

    def reset(self):
        """As in a new process, once no loader is open."""
        self.call("cuCtxSetCurrent", None)
        for index in self.contexts:
            self.call("cuDevicePrimaryCtxRelease", index)
        self.contexts, self.streams, self.postponed, self.downloads = {}, {}, None, 0


runtime = Runtime(os.environ[VARIABLE]) if VARIABLE in os.environ else None


class Event:
    def __init__(self, stream):
        self.index, self.downloads, stream.downloads = stream.device.index, stream.downloads, 0
        with torch.cuda.device(self.index):
            self.handle = runtime.make("cuEventCreate", 2)
            runtime.call("cuEventRecord", self.handle, stream.cuda_stream)
        weakref.finalize(self, runtime.destroy, self.index, "cuEventDestroy", self.handle)

    def query(self):
        with runtime.inside(self.index):
            return runtime.attempt("cuEventQuery", self.handle) == 0

    def synchronize(self):
        with runtime.inside(self.index):
            runtime.call("cuEventSynchronize", self.handle)
        runtime.downloads -= self.downloads
        self.downloads = 0


class Stream:
    def __init__(self, index, default=False):
        self.device, self.cuda_stream, self.downloads = torch.device("cuda", index), 0, 0
        if not default:
            with torch.cuda.device(index):
                self.cuda_stream = runtime.make("cuStreamCreate", 1)
            atexit.register(runtime.destroy, index, "cuStreamDestroy", self.cuda_stream)

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        event = other.record_event()
        with torch.cuda.device(self.device):
            runtime.call("cuStreamWaitEvent", self.cuda_stream, event.handle, 0)

    def synchronize(self):
        with runtime.inside(self.device.index):
            runtime.call("cuStreamSynchronize", self.cuda_stream)


class OnGpu(torch.Tensor):
    """For a writer."""

    is_cuda, device = True, torch.device("cuda", 1)

    def record_stream(self, stream):
        assert stream.device == self.device


class Pinned(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def copy_(self, source, non_blocking):
        stream = runtime.current_stream(source.device)
        runtime.memory += [self, source]
        with torch.cuda.device(source.device):
            where = self.data_ptr(), source.data_ptr()
            runtime.call("cuMemcpyDtoHAsync", *where, source.nbytes, stream.cuda_stream)
        stream.downloads += 1
        runtime.downloads += 1


def empty(shape, dtype, device, pin_memory=False):
    """It is never freed, because a copy to it may still be queued."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).fill_(0xDB)
    runtime.memory.append(tensor)
    return tensor.as_subclass(Pinned) if pin_memory else tensor


def record_stream(tensor, stream):
    """The host stands for the consumer's kernels, so it runs only what that stream waits for."""
    if stream.cuda_stream != runtime.controls.held:
        stream.synchronize()


def install():
    torch.cuda._exchange_device = runtime.exchange_device
    torch.cuda._maybe_exchange_device = runtime.maybe_exchange_device
    torch.cuda._get_device_index = runtime.index_of
    torch.cuda.current_device, torch.cuda.set_device = (
        runtime.current_device,
        runtime.exchange_device,
    )
    torch.cuda.current_stream, torch.cuda.set_stream = runtime.current_stream, runtime.set_stream
    torch.cuda.Stream = Stream
    torch._C._cuda_hasPrimaryContext = runtime.has_context
    torch.Tensor.record_stream = record_stream
    # The rest of PyTorch must go on finding no GPU.
    gpus = {"is_available": lambda: True, "device_count": lambda: DEVICES}
    seen = {
        "cuda": SimpleNamespace(**vars(torch.cuda) | gpus),
        "device": lambda kind, index: torch.device("cpu", index),
        "empty": empty,
    }
    _cuda.sys = SimpleNamespace(modules={"torch": SimpleNamespace(**vars(torch) | seen)})
    atexit.register(runtime.reset)
    return runtime
