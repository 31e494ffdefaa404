"""The signatures of the BLAS and LAPACK routines that the built-in kernels call.

Each family lists its Fortran arguments, mostly by their usual names. A name tells the kind:

    m n k l ib       a dimension. The count of right-hand sides is k
    found            the dimension k of an eigensolver: how many eigenvalues it found. The routine
                     sets it, so it can be read only after the call
    trans* side uplo diag job* range norm balanc sense    a flag of one letter
    alpha beta       a scalar
    real_*           a scalar that is real in a complex routine too
    ld* inc* l*work  a leading dimension, an increment, the length of a workspace
    itype il iu      other integers
    anything else    an array, or a result

An argument in brackets belongs to the complex routines alone, and one in braces to the real ones.
"""

from __future__ import annotations

import re

DIMENSIONS = ("m", "n", "k", "l", "ib")

ARGUMENTS = {
    # BLAS 3
    "gemm": "transa transb m n k alpha a lda b ldb beta c ldc",
    "symm": "side uplo m n alpha a lda b ldb beta c ldc",
    "hemm": "side uplo m n alpha a lda b ldb beta c ldc",
    "trsm": "side uplo transa diag m n alpha a lda b ldb",
    "trmm": "side uplo transa diag m n alpha a lda b ldb",
    "syrk": "uplo trans n k alpha a lda beta c ldc",
    "herk": "uplo trans n k real_alpha a lda real_beta c ldc",
    "syr2k": "uplo trans n k alpha a lda b ldb beta c ldc",
    "her2k": "uplo trans n k alpha a lda b ldb real_beta c ldc",
    # BLAS 2
    "gemv": "trans m n alpha a lda x incx beta y incy",
    "symv": "uplo n alpha a lda x incx beta y incy",
    "trsv": "uplo trans diag n a lda x incx",
    "trmv": "uplo trans diag n a lda x incx",
    "ger": "m n alpha x incx y incy a lda",
    "gerc": "m n alpha x incx y incy a lda",
    "syr": "uplo n real_alpha x incx a lda",
    # BLAS 1
    "scal": "n alpha x incx",
    "rscal": "n real_alpha x incx",
    "copy": "n x incx y incy",
    "swap": "n x incx y incy",
    "axpy": "n alpha x incx y incy",
    "dot": "n x incx y incy",
    "dotu": "n x incx y incy",
    "nrm2": "n x incx",
    "asum": "n x incx",
    "iamax": "n x incx",
    "rot": "n x incx y incy real_c real_s",
    # Linear systems
    "potrf": "uplo n a lda info",
    "potrs": "uplo n k a lda b ldb info",
    "potri": "uplo n a lda info",
    "posv": "uplo n k a lda b ldb info",
    "getrf": "m n a lda ipiv info",
    "getrs": "trans n k a lda ipiv b ldb info",
    "getri": "n a lda ipiv work lwork info",
    "gesv": "n k a lda ipiv b ldb info",
    "sytrf": "uplo n a lda ipiv work lwork info",
    "trtrs": "uplo trans diag n k a lda b ldb info",
    "trtri": "uplo diag n a lda info",
    "gecon": "norm n a lda real_anorm rcond work {iwork} [rwork] info",
    "pocon": "uplo n a lda real_anorm rcond work {iwork} [rwork] info",
    "trcon": "norm uplo diag n a lda rcond work {iwork} [rwork] info",
    # QR and least squares
    "geqrf": "m n a lda tau work lwork info",
    "geqp3": "m n a lda jpvt tau work lwork [rwork] info",
    "orgqr": "m n k a lda tau work lwork info",
    "ormqr": "side trans m n k a lda tau c ldc work lwork info",
    "geqrt": "m n ib a lda t ldt work info",
    "gemqrt": "side trans m n k ib v ldv t ldt c ldc work info",
    "tpqrt": "m n l ib a lda b ldb t ldt work info",
    "tpmqrt": "side trans m n k l ib v ldv t ldt a lda b ldb work info",
    "gels": "trans m n k a lda b ldb work lwork info",
    "gelsd": "m n k a lda b ldb s real_rcond rank work lwork [rwork] iwork info",
    # Eigenvalues and singular values
    "syev": "jobz uplo n a lda w work lwork [rwork] info",
    "syevd": "jobz uplo n a lda w work lwork [rwork] [lrwork] iwork liwork info",
    "syevr": "jobz range uplo n a lda real_vl real_vu il iu real_abstol found w z ldz isuppz "
    "work lwork [rwork] [lrwork] iwork liwork info",
    "syevx": "jobz range uplo n a lda real_vl real_vu il iu real_abstol found w z ldz "
    "work lwork [rwork] iwork ifail info",
    "sygv": "itype jobz uplo n a lda b ldb w work lwork [rwork] info",
    "sygvx": "itype jobz range uplo n a lda b ldb real_vl real_vu il iu real_abstol found w z ldz "
    "work lwork [rwork] iwork ifail info",
    "sygvd": "itype jobz uplo n a lda b ldb w work lwork [rwork] [lrwork] iwork liwork info",
    "sytrd": "uplo n a lda d e tau work lwork info",
    "geev": "jobvl jobvr n a lda w {wi} vl ldvl vr ldvr work lwork [rwork] info",
    "geevx": "balanc jobvl jobvr sense n a lda w {wi} vl ldvl vr ldvr ilo ihi scale abnrm rconde "
    "rcondv work lwork {iwork} [rwork] info",
    "gesdd": "jobz m n a lda s u ldu vt ldvt work lwork [rwork] iwork info",
    "gesvd": "jobu jobvt m n a lda s u ldu vt ldvt work lwork [rwork] info",
}

#: The s, d, c and z routines of the families whose names do not follow the rule.
_NAMES = {
    "dot": "sdot ddot cdotc zdotc",
    "ger": "sger dger cgeru zgeru",
    "nrm2": "snrm2 dnrm2 scnrm2 dznrm2",
    "asum": "sasum dasum scasum dzasum",
    "iamax": "isamax idamax icamax izamax",
    "rot": "srot drot csrot zdrot",
    "rscal": "srscal drscal csscal zdscal",
}
#: Families whose complex routines are the Hermitian or unitary ones.
_COMPLEX_NAMES = {
    "symv": "hemv",
    "syr": "her",
    "orgqr": "ungqr",
    "ormqr": "unmqr",
    "syev": "heev",
    "syevd": "heevd",
    "syevr": "heevr",
    "syevx": "heevx",
    "sygv": "hegv",
    "sygvd": "hegvd",
    "sygvx": "hegvx",
    "sytrd": "hetrd",
}
#: What the routines that are functions return: a scalar (x), a real one (r) or an integer (i).
RESULTS = {"dot": "x", "dotu": "x", "nrm2": "r", "asum": "r", "iamax": "i"}

_KINDS = {
    "t": "trans[ab]?",
    "s": "side",
    "u": "uplo",
    "d": "diag|job.+|range|norm|balanc|sense",
    "i": "|".join([*DIMENSIONS, "ld.+", "inc[xy]", "l.?work", "itype", "i[lu]"]),
    "x": "alpha|beta",
    "r": "real_.+",
    "!": "info",
    "p": ".+",
}


def routine_name(precision: str, family: str) -> str:
    """The name that libraries use, such as `dgemm`, `idamax` or `zungqr`."""
    if family in _NAMES:
        return _NAMES[family].split()["sdcz".index(precision)]
    return precision + (_COMPLEX_NAMES.get(family, family) if precision in "cz" else family)


def argument_names(family: str, precision: str = "d") -> list[str]:
    absent = "{" if precision in "cz" else "["
    return [name.strip("[]{}") for name in ARGUMENTS[family].split() if name[0] != absent]


def argument_kinds(family: str, precision: str = "d") -> str:
    """A letter for each argument, as `routines.py` explains them."""
    return "".join(map(argument_kind, argument_names(family, precision)))


def argument_kind(name: str) -> str:
    return next(kind for kind, names in _KINDS.items() if re.fullmatch(names, name))
