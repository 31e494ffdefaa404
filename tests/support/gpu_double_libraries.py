"""The GPU double's cuBLAS and cuSOLVER, with the arithmetic done by NumPy and SciPy."""

import ctypes
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy.linalg

DTYPES = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_OP_C": 2,
    "CUBLAS_SIDE_LEFT": 0,
    "CUBLAS_SIDE_RIGHT": 1,
    "CUBLAS_FILL_MODE_LOWER": 0,
    "CUBLAS_FILL_MODE_UPPER": 1,
    "CUBLAS_DIAG_NON_UNIT": 0,
    "CUBLAS_DIAG_UNIT": 1,
    "CUBLAS_DEFAULT_MATH": 0,
    "CUBLAS_POINTER_MODE_HOST": 0,
}
#: Real flops, from the leading arguments of each routine.
FLOPS = {
    "gemm": lambda ta, tb, m, n, k, *_: 2 * m * n * k,
    "geam": lambda *_: 0,
    "potrf": lambda uplo, n, *_: n**3 / 3,
    "getrf": lambda m, n, *_: max(m, n) * min(m, n) ** 2 - min(m, n) ** 3 / 3,
    **dict.fromkeys(("trsm", "trmm"), lambda side, u, t, d, m, n, *_: m * n * (m, n)[side]),
    **dict.fromkeys(("syrk", "herk"), lambda uplo, trans, n, k, *_: n * n * k),
}


def _op(a, trans):
    return (a, a.T, a.conj().T)[trans]


def _mask(n, uplo):
    lower = np.tri(n, dtype=bool)
    return (lower, lower.T)[uplo]


def _triangle(a, uplo, diag):
    part = np.where(_mask(len(a), uplo), a, 0)
    if diag:
        np.fill_diagonal(part, 1)
    return part


def _scaled(beta, c):
    return beta * c if beta else 0


class Libraries:
    def __init__(self, gpus):
        self.gpus = gpus
        self.handles = {}  # by (library, thread, GPU)
        self.bound = {}  # each handle's stream

    def handle(self, library):
        key = library, threading.get_ident(), self.gpus.open_context()
        if status := self.gpus.no_handle.get(key[2]):
            raise RuntimeError(status)
        with self.gpus.lock:
            return self.handles.setdefault(key, 1000 + len(self.handles))

    def cublas(self, stream_at):
        return SimpleNamespace(
            CUBLASError=RuntimeError,
            getVersion=lambda handle: 120900,
            setPointerMode=lambda handle, mode: None,
            setStream=lambda handle, stream: self.bound.update({handle: stream_at(stream)}),
            **CONSTANTS,
            **self._wrappers("cublas", "gemm", "geam", "trsm", "syrk"),
        )

    def cusolver(self):
        families = "potrf", "potrf_bufferSize", "getrf", "getrf_bufferSize"
        return SimpleNamespace(
            getProperty=(11, 7, 5).__getitem__, **self._wrappers("cusolver", *families)
        )

    def symbols(self):
        """What CuPy does not wrap. These run on the stream that the handle was last bound to."""
        names = [p + "trmm" for p in "sdcz"] + ["cherk", "zherk"]
        return {f"cublas{name.capitalize()}_v2": Symbol(self, name) for name in names}

    def _wrappers(self, library, *families):
        names = [letter + family for letter in DTYPES for family in families]
        return {name: partial(self._wrapped, library, name) for name in names}

    def _wrapped(self, library, name, handle, *arguments):
        self.bound[handle] = self.gpus.current.stream()
        return self.call(library, name, handle, *arguments)

    def call(self, library, name, handle, *arguments):
        gpus = self.gpus
        if handle != self.handle(library):
            gpus.refuse(f"{name} got the handle of another library, thread or GPU")
        if any(type(each) is not int for each in arguments):
            gpus.refuse(f"{name} takes only integers and addresses, not {arguments}")
        if name.endswith("_bufferSize"):
            return gpus.workspace
        loading = gpus.timing and gpus.timing.load_seconds and not gpus.calls[name]
        if loading or name in gpus.synchronising:
            gpus.synchronize()
        if loading:
            gpus.timing.now += gpus.timing.load_seconds
        gpus.calls[name] += 1
        run, reads, writes = getattr(self, f"_{name[1:]}")(DTYPES[name[0]], *arguments)
        stream = self.bound.get(handle, gpus.null_streams[gpus.current.device_id])
        flops = FLOPS[name[1:]](*arguments) * (4 if name[0] in "cz" else 1)
        stream.enqueue(run, reads, writes, gpus.duration(flops, reads + writes))
        return 0

    def _operand(self, address, rows, columns, ld, dtype, trans=0):
        return self.gpus.matrix(
            address, *((columns, rows) if trans else (rows, columns)), ld, dtype
        )

    def _gemm(self, dtype, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        alpha, beta = self.gpus.scalar(alpha, dtype), self.gpus.scalar(beta, dtype)
        a, b = self._operand(a, m, k, lda, dtype, ta), self._operand(b, k, n, ldb, dtype, tb)
        c = self._operand(c, m, n, ldc, dtype)
        return lambda: np.copyto(c, alpha * _op(a, ta) @ _op(b, tb) + _scaled(beta, c)), [a, b], [c]

    def _geam(self, dtype, ta, tb, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
        if (c == a and (ta or lda != ldc)) or (c == b and (tb or ldb != ldc)):
            self.gpus.refuse("geam works in place only on an untransposed operand of the same ld")
        alpha, beta = self.gpus.scalar(alpha, dtype), self.gpus.scalar(beta, dtype)
        a, b = self._operand(a, m, n, lda, dtype, ta), self._operand(b, m, n, ldb, dtype, tb)
        c = self._operand(c, m, n, ldc, dtype)
        return lambda: np.copyto(c, alpha * _op(a, ta) + _scaled(beta, _op(b, tb))), [a, b], [c]

    def _trsm(self, dtype, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
        alpha, order = self.gpus.scalar(alpha, dtype), (m, n)[side]
        a, b = self._operand(a, order, order, lda, dtype), self._operand(b, m, n, ldb, dtype)

        def run():
            factor = _op(_triangle(a, uplo, diag), trans)
            factor, rhs = (factor.T, b.T) if side else (factor, b)
            lower = (uplo == 0) ^ (trans != 0) ^ (side == 1)
            trsm = scipy.linalg.get_blas_funcs("trsm", dtype=dtype)
            rhs[...] = trsm(alpha, factor, rhs, lower=lower)

        return run, [a], [b]

    def _trmm(self, dtype, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, c, ldc):
        alpha, order = self.gpus.scalar(alpha, dtype), (m, n)[side]
        a, b = self._operand(a, order, order, lda, dtype), self._operand(b, m, n, ldb, dtype)
        c = self._operand(c, m, n, ldc, dtype)

        def run():
            factor = alpha * _op(_triangle(a, uplo, diag), trans)
            c[...] = b @ factor if side else factor @ b

        return run, [a, b], [c]

    def _syrk(self, dtype, *arguments):
        return self._rank_k(dtype, dtype, 1, *arguments)

    def _herk(self, dtype, *arguments):
        return self._rank_k(dtype, np.finfo(dtype).dtype, 2, *arguments)

    def _rank_k(self, dtype, scalars, other, uplo, trans, n, k, alpha, a, lda, beta, c, ldc):
        if trans not in (0, other):
            self.gpus.refuse(f"a rank-k update does not take operation {trans}")
        alpha, beta = self.gpus.scalar(alpha, scalars), self.gpus.scalar(beta, scalars)
        a, c = self._operand(a, n, k, lda, dtype, trans), self._operand(c, n, n, ldc, dtype)

        def run():
            product = _op(a, trans) @ _op(_op(a, trans), other)
            np.copyto(c, alpha * product + _scaled(beta, c), where=_mask(n, uplo))

        return run, [a], [c]

    def _potrf(self, dtype, uplo, n, a, lda, work, lwork, info):
        if lwork < self.gpus.workspace:
            self.gpus.refuse("potrf's workspace is too small")
        a, work = self._operand(a, n, n, lda, dtype), self._operand(work, lwork, 1, lwork, dtype)
        info = self._operand(info, 1, 1, 1, np.int32)

        def run():
            potrf = scipy.linalg.get_lapack_funcs("potrf", dtype=dtype)
            a[...], info[...] = potrf(a, lower=not uplo, clean=False)

        return run, [], [a, work, info]

    def _getrf(self, dtype, m, n, a, lda, work, ipiv, info):
        a = self._operand(a, m, n, lda, dtype)
        work = self._operand(work, self.gpus.workspace, 1, self.gpus.workspace, dtype)
        ipiv = self._operand(ipiv, min(m, n), 1, m, np.int32)
        info = self._operand(info, 1, 1, 1, np.int32)

        def run():
            a[...], pivots, info[...] = scipy.linalg.get_lapack_funcs("getrf", dtype=dtype)(a)
            ipiv[:, 0] = pivots + 1

        return run, [], [a, work, ipiv, info]


class Symbol:
    """A C function as ctypes calls it: an address that is not declared a pointer is cut short."""

    def __init__(self, libraries, name):
        self.libraries, self.name, self.argtypes = libraries, name, None

    def __call__(self, *arguments):
        kinds = self.argtypes or [ctypes.c_int] * len(arguments)
        values = [kind(each).value or 0 for kind, each in zip(kinds, arguments, strict=True)]
        return self.libraries.call("cublas", self.name, *values)
