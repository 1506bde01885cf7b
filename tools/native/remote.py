"""Sends the jobs of the public ops to a runner in another process. See runner.cpp."""

import atexit
import ctypes
import struct
import subprocess
import threading

import mlx_indexing as mi


class Remote:
    def __init__(self, *command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()
        atexit.register(self._process.communicate)

    def _receive(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            raise RuntimeError(f"the runner ended with status {self._process.wait()}")
        return data

    def run(self, job, operands):
        with self._lock:
            self._exchange(job, operands)

    def _exchange(self, job, operands):
        *arrays, (flag, *_) = operands
        sent = [ctypes.string_at(address + low, high - low) for address, low, high, _ in arrays]
        words = (mi.get_num_threads(), len(job), *job, len(arrays))
        pipe = self._process.stdin
        pipe.write(struct.pack(f"{len(words)}q", *words))
        for data, (_, low, _, _) in zip(sent, arrays, strict=True):
            pipe.write(struct.pack("q", len(data)) + data + struct.pack("q", -low))
        pipe.flush()
        if self._receive(1) != b"\0":
            ctypes.c_uint32.from_address(flag).value = 1
        for before, (address, low, _, _) in zip(sent, arrays, strict=True):
            # An input may share its memory with the output, whose new bytes must stay.
            if (after := self._receive(len(before))) != before:
                ctypes.memmove(address + low, after, len(after))
