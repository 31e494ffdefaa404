"""What other tools call a kernel, a device, a batch and a number type.

Names of columns are spelled as `column_name` gives them, in order of preference.
"""

from __future__ import annotations

import re

from perfcal_runtime import kernels
from perfcal_runtime.models.schema import NUMBER_TYPES

#: Columns that name the kernel whatever they hold.
KERNEL_COLUMNS = ("function", "routine", "benchmark")
#: Columns that name the kernel if they hold BLAS names. Often they name an implementation.
BLAS_NAME_COLUMNS = (
    *KERNEL_COLUMNS,
    *("rocblas_function", "func", "op", "op_name", "operation", "operationkind"),
    *("kernel_name", "kernelname", "name"),
)
DEVICE_COLUMNS = ("device_name", "gpu", "gpu_name", "gpu_model", "gfx", "gcnarchname")
BATCH_COLUMNS = ("batch_count", "batchcount", "batch", "batch_size", "batchsize")
TRANSPOSE_COLUMNS = re.compile(r"trans(?:pose)?_?([ab])")
#: Columns that hold a number type whatever their cells are.
TYPE_COLUMNS = re.compile(r"(?:(?:gemm|in|input|a)_)?(?:dtype|data_?type)|a_type")
#: Columns that hold a number type if all their cells are known ones.
POSSIBLE_TYPE_COLUMNS = ("precision", "prec", "type", "a", "t")

_TYPES = {
    "fp32": r"s|single|float|(?:f|fp|float)32|32f",
    "fp64": r"d|double|(?:f|fp|float)64|64f",
    "complex64": r"c|complex64|c32|cf32|f32_c",
    "complex128": r"z|complex128|c64|cf64|f64_c",
    "fp16": r"h|half|(?:f|fp|float)16|16f",
    "bf16": r"(?:bf|bfloat)16|16bf",
    "tf32": r"(?:tf|xf|tfloat|tensorfloat)32",
    "fp8": r"(?:f|bf|fp|float)8(?:_?(?:e\dm\d|fn|fnuz)\w*)?|(?:8f_|f)?e[45]m[23]",
}
_TYPE_AFFIXES = re.compile(r"^(?:torch\.|np\.|numpy\.|cuda_r_|hip_r_|__(?:nv_)?)|(?:_r|_t|:\w+)$")
_PRECISION_OF_TYPE = {"fp32": "s", "fp64": "d", "complex64": "c", "complex128": "z"}

_LIBRARY_PREFIX = re.compile(r"^(?:cblas|cublas|rocblas|hipblas|lapacke|magma|bm)_?")
_GPU = re.compile(
    r"(?<![a-z0-9])(?:nvidia(?! grace)|geforce|quadro|tesla|titan [vx]|radeon|instinct"
    r"|[rg]tx(?: ?\d+)?|gfx\d{2}\w+|sm_?\d{2,3}a?|mi\d{2,3}[ax]?|g?[abhpv][1238]00"
    r"|a[1-4]0g?|a[2-6]000|l4|l40s?|t4|k[248]0[mx]?|arc [ab]\d+|data center gpu)(?![a-z0-9])"
)


def number_type(cell: str) -> str | None:
    """`bf16` for `torch.bfloat16` or `bf16_r`, and so on. None for an unknown type."""
    plain = _TYPE_AFFIXES.sub("", cell.casefold())
    return next((name for name, forms in _TYPES.items() if re.fullmatch(forms, plain)), None)


def blas_name(cell: str) -> str | None:
    """The built-in kernel or family that a name such as `cublasSgemm` stands for, if any."""
    plain = _LIBRARY_PREFIX.sub("", cell.casefold())
    plain = re.sub(r"(?<=gemm)_?(?:strided)?_?(?:batched)?_?(?:ex|v2)?$|_$", "", plain)
    return plain if kernels.find(plain) or plain in kernels.FAMILIES else None


def typed_kernel(kernel: str, cell: str) -> tuple[str, str]:
    """The kernel and the value of its `dtype` flag for a row that states a number type.

    The type chooses a built-in kernel's precision. One that BLAS has no letter for is a variant
    of single precision.
    """
    known = number_type(cell)
    stated = kernels.find(kernel)
    family = kernels.family_of(kernel)
    if not cell or family not in kernels.FAMILIES:
        return kernel, known or cell
    letter = _PRECISION_OF_TYPE.get(known or "", "s")
    if stated and stated.precision in "cz":
        # The type of a complex kernel is often given as that of its parts.
        letter = {"s": "c", "d": "z"}.get(letter, letter)
    if known is None:
        return (kernel if stated else kernels.get(letter + family).name), cell
    return kernels.get(letter + family).name, known if known in NUMBER_TYPES else ""


def names_gpu(text: str) -> bool:
    """Whether the text holds a GPU's product name or architecture, such as `H100` or `gfx942`."""
    plain = text.casefold()
    return not plain.startswith("cpu") and bool(_GPU.search(plain))


def is_gpu(device: str) -> bool:
    """Whether a table's device is a GPU, by its class or its product name."""
    return device.casefold().startswith(("cuda", "gpu")) or names_gpu(device)
