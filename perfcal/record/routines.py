"""The routines that are recorded, and how a call is restated in the terms of a table of calls.

The signatures are those that SciPy installs for Cython, as `cdef void dpotrf(char *uplo, int *n,
d *a, int *lda, int *info)`. Those of CBLAS, LAPACKE and the batched routines follow by rule.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple

from perfcal_runtime import kernels
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.schema import BATCH

Variant = tuple[tuple[str, str], ...]

_DECLARATION = re.compile(r"^cdef \w+ ([sdczi]\w+)\((.*)\)", re.MULTILINE)
#: Enquiries, and tests of one number that the libraries make for each element of a matrix.
_NOT_RECORDED = re.compile(r"ila.+|ieeeck|chla_transtype|.(la)?isnan|.cabs1")

#: Routines that SciPy lacks and that have the arguments of another: its name, and what theirs is.
_BLAS_ALIKE = {r"([cz]gemm)": r"\g<1>3m"}
_LAPACK_ALIKE = {
    r"(.(?:ge|po)trf)": r"\g<1>2",
    r"(.gg(?:es|ev))": r"\g<1>3",
    r"(.gel)s": r"\1st",
    r"(.)gels": r"\1getsls",
    r"(.(?:sy|he)(?:ev[drx]?|gv)|.[sh]bevd)": r"\1_2stage",
    r"(.(?:sy|he)(?:sv|tr[fis]|con))": r"\1_rook",
    r"(.(?:sy|he)(?:sv|trf))": r"\1_aa",
}
#: The others that SciPy lacks. `?` is any precision. An argument in brackets belongs to the
#: complex routines alone, and one in braces to the real ones.
_BLAS_EXTENSIONS = {
    "?gemmt ?gemmtr": "uplo transa transb n k alpha a lda b ldb beta c ldc",
    "?axpby": "n alpha x incx beta y incy",
}
_LAPACK_EXTENSIONS = {
    "?geqr ?gelq": "m n a lda t tsize work lwork info",
    "?gemqr ?gemlq": "side trans m n k a lda t tsize c ldc work lwork info",
    "?gelqt": "m n nb a lda t ldt work info",
    "?gemlqt": "side trans m n k nb v ldv t ldt c ldc work info",
    "?tplqt": "m n l nb a lda b ldb t ldt work info",
    "?tpmlqt": "side trans m n k l nb v ldv t ldt a lda b ldb work info",
    "?geqpf": "m n a lda jpvt tau work [rwork] info",
    "?gesvdx": "jobu jobvt range m n a lda vl vu il iu ns s u ldu vt ldvt work lwork [rwork] "
    "iwork info",
    "?gesvdq": "joba jobp jobr jobu jobv m n a lda s u ldu v ldv rank iwork liwork work lwork "
    "rwork lrwork info",
    "cgesvj zgesvj": "joba jobu jobv m n a lda s mv v ldv work lwork rwork lrwork info",
    "cgejsv zgejsv": "joba jobu jobv jobr jobt jobp m n a lda s u ldu v ldv work lwork rwork "
    "lrwork iwork info",
    "sbdsvdx dbdsvdx": "uplo jobz range n d e vl vu il iu ns s z ldz work iwork info",
    "?ggsvd3": "jobu jobv jobq m n p found_k found_l a lda b ldb alpha beta u ldu v ldv q ldq "
    "work lwork [rwork] iwork info",
    "?gghd3": "compq compz n ilo ihi a lda b ldb q ldq z ldz work lwork info",
    "?trevc3": "side howmny select n t ldt vl ldvl vr ldvr mm used work lwork [rwork] [lrwork] "
    "info",
    "?sysv_rk chesv_rk zhesv_rk": "uplo n nrhs a lda e ipiv b ldb work lwork info",
    "?sytrf_rk chetrf_rk zhetrf_rk ?sytri_3 chetri_3 zhetri_3": "uplo n a lda e ipiv work lwork "
    "info",
    "?sytrs_3 chetrs_3 zhetrs_3": "uplo n nrhs a lda e ipiv b ldb info",
    "?sycon_3 checon_3 zhecon_3": "uplo n a lda e ipiv anorm rcond work {iwork} info",
    "?sytrf_aa_2stage chetrf_aa_2stage zhetrf_aa_2stage": "uplo n a lda tb tsize ipiv ipiv2 work "
    "lwork info",
    "?sysv_aa_2stage chesv_aa_2stage zhesv_aa_2stage": "uplo n nrhs a lda tb tsize ipiv ipiv2 b "
    "ldb work lwork info",
    "?sytrs_aa_2stage chetrs_aa_2stage zhetrs_aa_2stage": "uplo n nrhs a lda tb tsize ipiv ipiv2 "
    "b ldb info",
    "ssbev_2stage dsbev_2stage chbev_2stage zhbev_2stage": "jobz uplo n kd ab ldab w z ldz work "
    "lwork [rwork] info",
    "ssbevx_2stage dsbevx_2stage chbevx_2stage zhbevx_2stage": "jobz range uplo n kd ab ldab q ldq "
    "vl vu il iu abstol used w z ldz work lwork [rwork] iwork ifail info",
    "sorcsd2by1 dorcsd2by1 cuncsd2by1 zuncsd2by1": "jobu1 jobu2 jobv1t m p q x11 ldx11 x21 ldx21 "
    "theta u1 ldu1 u2 ldu2 v1t ldv1t work lwork [rwork] [lrwork] iwork info",
    "?sytrs_aa chetrs_aa zhetrs_aa": "uplo n nrhs a lda ipiv b ldb work lwork info",
}
_FLAG_NAME = re.compile(r"trans[ab]?|side|uplo|job.+|comp[qz]|range|howmny")
_BATCHED = re.compile(r".(gemm|gemm3m|trsm)")

#: LAPACK's sizes, and the columns that take them unless the routine has another use for those.
_COLUMNS = {name: name for name in ("m", "n", "k", "l", "p", "q")}
_COLUMNS |= {"kl": "k", "ku": "l", "kd": "k", "nrhs": "k", "nb": "ib"}
#: How many eigenvalues a solver found in its range. It is the last size, and a result of the call.
_FOUND = "found"
_LETTERS = {"tran": "NTC", "side": "LR", "uplo": "LU", "diag": "NU"}
_OPPOSITE = {"side": {"L": "R", "R": "L"}, "uplo": {"L": "U", "U": "L"}}

_WORKSPACE = re.compile(r"l?[rib]?work|swork|ldwork")
_WORKSPACE_LENGTHS = ("lwork", "lrwork", "liwork", "tsize")
#: The arrays that LAPACKE has in place of a workspace that holds results.
_LAPACKE_OUTPUTS = dict.fromkeys(("gesvd", "gesvx", "gbsvx", "gesvj", "gesvdx"), 1)
_LAPACKE_OUTPUTS |= {"gejsv": 2, "syconv": 1, "larfx": 1, "bdsvdx": 1, "ggsvd3": 1}
#: The scalars that LAPACKE takes in floating-point registers, as `routine argument`.
_LAPACKE_SCALARS = re.compile(
    r".+ (anorm|abstol|cfrom|cto|tol[ab]?|vu)|.gels. rcond|.larfx tau"
    r"|.(laset|[sh]frk|tfsm|syr) (alpha|beta)"
)


class DistinctCall(NamedTuple):
    """What sets a row of the table apart from the others."""

    kernel: str
    flags: Variant
    sizes: tuple[tuple[str, int], ...]
    threads: int  # 0 if unknown
    is_strided: bool = False
    library: str = ""
    library_version: str = ""


@dataclass
class Tally:
    """A number of calls, and the sum of their times.

    strides: how many had each greatest leading dimension and increment. 0 stands for none.
    startup_seconds: what the library's start-up added to the calls, which is not in `seconds`.
    """

    count: int = 0
    seconds: float = 0.0
    startup_seconds: float = 0.0
    strides: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, count: int, seconds: float, strides: tuple[int, int] = (0, 0)) -> None:
        self.count += count
        self.seconds += seconds
        self.strides[strides] = self.strides.get(strides, 0) + count

    def typical_strides(self) -> tuple[int, int]:
        return max(self.strides, key=self.strides.__getitem__)


class Argument(NamedTuple):
    """type: as SciPy has it: `char`, `int`, or a precision's letter."""

    name: str
    type: str


@dataclass(frozen=True)
class RecordedRoutine:
    """A routine with its Fortran arguments.

    kernel: its name in a table of calls, which for a batched routine is the plain one's.
    dims, flags: their columns, by the argument's position.
    """

    name: str
    kernel: str
    arguments: tuple[Argument, ...]
    is_blas: bool
    dims: Mapping[int, str]
    flags: Mapping[int, str]

    @functools.cached_property
    def names(self) -> list[str]:
        return [argument.name for argument in self.arguments]

    @property
    def has_beta(self) -> bool:
        return self.is_blas and "beta" in self.names

    @property
    def is_grouped(self) -> bool:
        return "group_count" in self.names

    @property
    def returns_complex(self) -> bool:
        return self.name[1:] in ("dotc", "dotu")

    @functools.cached_property
    def roles(self) -> str:
        """What the recorder makes of each argument, as `Interface.letters` has it."""
        return "".join(map(self._role, range(len(self.arguments))))

    def places(self, role: str) -> list[int]:
        return [at for at, each in enumerate(self.roles) if each == role]

    def _role(self, at: int) -> str:
        name, kind = self.arguments[at]
        if at in self.dims:
            return "e" if name == _FOUND else "n"
        if at in self.flags:
            return "f"
        if name == "beta" and self.is_blas:
            return "z" if kind in ("c", "z") else "b"
        if kind != "int":
            return "."
        if name in _WORKSPACE_LENGTHS:
            return "w"
        return "v" if name.startswith("inc") else "l" if re.match("ld(?!work)", name) else "."

    def variant(
        self, letters: Mapping[str, str], *, zero_beta: bool | None, row_major: bool = False
    ) -> Variant | None:
        """The flags of the column-major call, as models spell them. None for an invalid call."""
        flags = {flag: letter.upper() for flag, letter in letters.items()}
        # LAPACK's routines that have no kernel give these flags further values, or take any.
        of_kernel = kernel.flags if (kernel := kernels.find(self.kernel)) else {}
        for flag, letter in flags.items():
            if flag.startswith("tran") and letter == "C" and self.name[0] in "sd":
                flags[flag] = "T"
            elif not re.fullmatch("[A-Z]", letter):
                flags[flag] = "O" if letter == "1" else ""  # the one-norm has both names
            allowed = _LETTERS.get(flag[:4]) if self.is_blas else of_kernel.get(flag)
            if allowed and flags[flag] not in set(allowed):
                return None
        if row_major:
            flags = self._transposed(flags)
        if zero_beta is not None and self.has_beta:
            flags["beta"] = "0" if zero_beta else "1"
        return tuple((flag, letter) for flag, letter in flags.items() if letter)

    def _transposed(self, flags: dict[str, str]) -> dict[str, str]:
        flags = {f: _OPPOSITE.get(f, {}).get(letter, letter) for f, letter in flags.items()}
        if "transb" in flags:
            flags["transa"], flags["transb"] = flags["transb"], flags["transa"]
        if "trans" in flags:
            transposed = "C" if self.name[1:] in ("herk", "her2k") else "T"
            flags["trans"] = transposed if flags["trans"] == "N" else "N"
        return flags

    def row_major_dims(self) -> tuple[str, ...]:
        """What each size of a row-major call is to the column-major one."""
        swapped = {"m": "n", "n": "m"} if "m" in self.dims.values() else {}
        if self.name[1:] == "gbmv":
            swapped |= {"k": "l", "l": "k"}
        return tuple(swapped.get(dim, dim) for dim in self.dims.values())

    def padded_ld(self, ld: int, sizes: Mapping[str, int], flags: Variant) -> int:
        """A call's greatest leading dimension, or 0 if packed operands need one as great."""
        letters = dict(flags)
        m, n, k = (sizes.get(dim, 0) for dim in "mnk")
        if "transb" in letters:
            rows = [m or n, k if letters["transa"] != "N" else 0]
            rows.append(k if letters["transb"] == "N" else n)
        elif "side" in letters and m:
            rows = [m, n if letters["side"] != "L" else 0]
        elif self.kernel.endswith(("rk", "r2k")):
            rows = [n, k if letters.get("trans") != "N" else 0]
        elif "ldab" in self.names or self.kernel[2:] in ("bmv", "bsv"):
            rows = [2 * k + sizes.get("l", 0) + 1, n if "ldb" in self.names else 0]
        elif m and sum(name.startswith("ld") for name in self.names) == 1:
            rows = [m]
        else:
            rows = [m, n]
        return ld if ld > max(*rows, 1) else 0


class Interface(NamedTuple):
    """One interface of a routine, as the recorder reads it.

    symbol: its name, without what builds add to it, such as Fortran's underscore.
    letters: one for each argument that takes a word, as an integer or an address does:
        n a size, e one that the call sets, f a flag, l a leading dimension, v an increment,
        w the length of a workspace, b a real beta, z a complex one, o the layout, . any other.
        A digit takes no word: beta is in the floating-point register of that number.
    words: the number of those arguments.
    lengths: the further words in which Fortran passes the lengths of the flags.
    """

    symbol: str
    routine: RecordedRoutine
    letters: str
    words: int
    lengths: int = 0

    @property
    def is_c(self) -> bool:
        return self.symbol.startswith(("cblas_", "LAPACKE_"))


@functools.cache
def routines() -> dict[str, RecordedRoutine]:
    """All that are recorded, by name."""
    found = {}
    for module, alike, extensions in [
        ("blas", _BLAS_ALIKE, _BLAS_EXTENSIONS),
        ("lapack", _LAPACK_ALIKE, _LAPACK_EXTENSIONS),
    ]:
        declared = dict(_declared(module))
        for pattern, other in alike.items():
            matches = filter(None, map(re.compile(pattern).fullmatch, declared))
            declared = {match.expand(other): declared[match[0]] for match in matches} | declared
        for name, arguments in (dict(_written(extensions)) | declared).items():
            kernel = name.replace("gemmtr", "gemmt")
            forms = _batched(name, arguments) if _BATCHED.fullmatch(name) else {}
            for each, its_arguments in ({name: arguments} | forms).items():
                found[each] = _routine(each, kernel, its_arguments, is_blas=module == "blas")
    return found


@functools.cache
def forms() -> list[Interface]:
    """In the order of their symbols, by which the recorder searches and numbers them."""
    found = []
    for routine in routines().values():
        lengths = sum(argument.type == "char" for argument in routine.arguments)
        found.append(Interface(routine.name, routine, routine.roles, len(routine.roles), lengths))
        found += _cblas_forms(routine) if routine.is_blas else _lapacke_forms(routine)
    return sorted(found, key=lambda form: form.symbol)


def _declared(module: str) -> Iterator[tuple[str, list[Argument]]]:
    path = files("scipy") / "linalg" / f"cython_{module}.pxd"
    if not path.is_file():
        raise InputError(f"{path} is missing, which has the routines' arguments; reinstall SciPy")
    for name, text in _DECLARATION.findall(path.read_text("utf-8")):
        if not _NOT_RECORDED.fullmatch(name):
            pairs = re.findall(r"(\w+) \*(\w+)", text)
            yield name, [Argument(each.removesuffix("_bn"), kind) for kind, each in pairs]


def _written(table: Mapping[str, str]) -> Iterator[tuple[str, list[Argument]]]:
    for patterns, text in table.items():
        for name in {each.replace("?", letter) for each in patterns.split() for letter in "sdcz"}:
            absent = "{" if name[0] in "cz" else "["
            words = [word.strip("[]{}") for word in text.split() if word[0] != absent]
            yield name, [_typed(word, name[0]) for word in words]


def _typed(name: str, precision: str) -> Argument:
    if name in _COLUMNS or name in _WORKSPACE_LENGTHS or name.startswith(("ld", "inc")):
        return Argument(name, "int")
    return Argument(name, "char" if _FLAG_NAME.fullmatch(name) else precision)


def _batched(name: str, arguments: list[Argument]) -> dict[str, list[Argument]]:
    """The batch that has groups of addresses, and the one that has a stride for each matrix."""
    strided = []
    for each in arguments:
        strided += [each, Argument("stride", "int")] if each.name.startswith("ld") else [each]
    batch = Argument(BATCH, "int")
    return {
        f"{name}_batch": [*arguments, Argument("group_count", "int"), batch],
        f"{name}_batch_strided": [*strided, batch],
    }


def _routine(name: str, kernel: str, arguments: list[Argument], is_blas: bool) -> RecordedRoutine:
    """Sizes come before the first array; a later `m` is a result, such as syevr's count."""
    if {Argument("il", "int"), Argument("m", "int")} <= set(arguments):
        arguments = [
            Argument(_FOUND, "int") if each == ("m", "int") else each for each in arguments
        ]
    names = [each.name for each in arguments]
    numbers = (at for at, each in enumerate(arguments) if each.type in ("s", "d", "c", "z"))
    first_array = next(numbers, len(arguments))
    # The auxiliary routines leave some sizes unused, and return others.
    is_auxiliary = re.match(".la(?!rf|rz)", name) is not None
    dims: dict[int, str] = {}
    for at, (each, kind) in enumerate(arguments):
        is_leading = each in _COLUMNS and at < first_array and not is_auxiliary
        if kind == "int" and (is_leading or each in ("n", BATCH) or names[at : at + 2] == [*"mn"]):
            column = _COLUMNS.get(each, each)
            dims[at] = each if column in dims.values() or column in names[at + 1 :] else column
        elif each == _FOUND and kind == "int" and "k" not in dims.values():
            dims[at] = "k"
    # `equed` is a result in most calls, and the others are named after columns of other tables.
    flags = {
        at: each
        for at, (each, kind) in enumerate(arguments)
        if kind == "char" and each not in ("equed", "id", "order")
    }
    return RecordedRoutine(name, kernel, tuple(arguments), is_blas, dims, flags)


def _cblas_forms(routine: RecordedRoutine) -> list[Interface]:
    """CBLAS starts with the layout of any matrix, and passes real scalars by value."""
    has_matrix = not {"a", "ap"}.isdisjoint(routine.names)
    letters = ["o"] if has_matrix else []
    words, reals = len(letters), 0
    for at, (name, kind) in enumerate(routine.arguments):
        # Level 1 calls alpha `da` or `sa`, and sdsdot has `sb`.
        is_scalar = re.fullmatch("alpha|beta|[sd]a|sb", name) or (
            routine.name.endswith("rot") and name in ("c", "s")
        )
        if is_scalar and kind in ("s", "d") and routine.dims and not routine.is_grouped:
            letters += [str(reals)] if name == "beta" else []
            reals += 1
        else:
            letters.append(routine.roles[at])
            words += 1
    form = Interface(f"cblas_{routine.name}", routine, "".join(letters), words)
    if routine.returns_complex:
        return [form, form._replace(symbol=f"{form.symbol}_sub", words=words + 1)]
    return [form]


def _lapacke_forms(routine: RecordedRoutine) -> list[Interface]:
    """LAPACKE is like CBLAS, returns `info`, and takes a workspace only where it says `_work`."""
    has_matrix = any(name.startswith("ld") or name in ("ap", "transr") for name in routine.names)
    found = []
    for suffix in ("", "_work"):
        letters = "o" if has_matrix else ""
        for at, name in enumerate(routine.names):
            is_scalar = _LAPACKE_SCALARS.fullmatch(f"{routine.name} {name}") or (
                name == "vl" and "vu" in routine.names
            )
            is_workspace = not suffix and _WORKSPACE.fullmatch(name)
            if not (is_scalar or is_workspace or name == "info"):
                letters += routine.roles[at]
        words = len(letters) + (0 if suffix else _LAPACKE_OUTPUTS.get(routine.name[1:], 0))
        found.append(Interface(f"LAPACKE_{routine.name}{suffix}", routine, letters, words))
    return found
