"""Compiling and running small C programs."""

import subprocess

from support.tools import require

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow"]
COMPILERS = {"c": ["gcc", "-std=c99"], "c++": ["g++", "-std=c++11"]}


def evaluate(folder, preamble, expressions, language="c"):
    """The value of each C expression, after `preamble`, with `folder` on the include path."""
    require(COMPILERS[language][0])
    prints = "".join(f'printf("%.17g\\n", (double)({each}));\n' for each in expressions)
    source = f"#include <stdio.h>\n{preamble}\nint main(void) {{\n{prints}return 0;\n}}\n"
    program = folder / "program"
    command = [*COMPILERS[language], *STRICT, f"-I{folder}", "-x", language, "-", "-o", program]
    built = subprocess.run([*command, "-lm"], input=source, text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    return [float(line) for line in subprocess.check_output([program], text=True).split()]
