"""No value that reaches a result comes from libm, or from numpy's functions that vary by CPU."""

import ast
import decimal
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest

import coordinator
import stages
from stageline import Coordinator
from stages.exact_math import elementwise, exp, log, power
from tests.support.gguf_writer import write_gguf
from tests.support.tiny import token_ids

INEXACT = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2"),
    *("pow", "power", "float_power", "cbrt", "hypot", "erf", "erfc", "logspace", "geomspace"),
    *(
        f"{a}{name}{h}"
        for name in ("sin", "cos", "tan")
        for a in ("", "a", "arc")
        for h in ("", "h")
    ),
    *("dot", "matmul", "einsum", "tensordot", "linalg", "normal", "standard_normal", "gauss"),
}
# These decide only when and where things run, or belong to the other kernels.
EXEMPT = ("planning", "cost_model", "draft_model", "hub_errors", "cuda", "reference")
EXEMPT += ("step_size", "speculation", "chain.py", "byte_sizes")  # no guess reaches a result
SCORING = """
import json, sys
from stageline import Coordinator
prompt, *models = sys.argv[1:]
for model in models:
    with Coordinator(model, threads=1) as llm:
        print(json.dumps(llm.score(json.loads(prompt))))
"""


@pytest.mark.quick
def test_each_function_gives_the_nearest_float_whatever_the_programs_decimal_settings():
    values = np.random.default_rng(0).uniform(0.001, 30, 200).tolist()
    strict = decimal.Context(3, decimal.ROUND_UP, traps=[decimal.FloatOperation, decimal.Inexact])
    with mpmath.workdps(60), decimal.localcontext(strict):
        for x, y in zip(values, values[::-1]):
            assert (exp(-x), log(x)) == (float(mpmath.exp(-x)), float(mpmath.log(x)))
            assert power(1e5 * x, y / 30) == float(mpmath.power(1e5 * x, y / 30))
    assert (power(10000, 0.25), power(256, -0.5), log(1), exp(0)) == (10, 0.0625, 0, 1)


@pytest.mark.quick
def test_values_out_of_range_give_what_floats_do():
    edges = np.array([-math.inf, -1e38, 0, 100, 1e38, math.inf, math.nan], np.float32)
    np.testing.assert_equal(elementwise(exp, edges), [0, 0, 1, *[math.inf] * 3, math.nan])
    np.testing.assert_equal(elementwise(log, edges[[1, 2, 5]]), [math.nan, -math.inf, math.inf])


def is_inexact(node):
    match node:
        case ast.Attribute(ast.Name("math" | "np" | "rng" | "random"), name):
            return name in INEXACT
        case ast.ImportFrom("math" | "numpy", names):
            return any(alias.name in INEXACT for alias in names)
        case ast.BinOp(ast.Constant(2 | 10), ast.Pow(), exponent):
            return not ast.unparse(exponent).lstrip("-").isdigit()
        case ast.BinOp(op=ast.Pow() | ast.MatMult()) | ast.AugAssign(op=ast.Pow() | ast.MatMult()):
            return True
    return False


@pytest.mark.quick
def test_the_source_calls_no_function_whose_bits_vary():
    root = Path(stages.__file__).parents[1]
    paths = [p for own in (stages, coordinator) for p in Path(own.__file__).parent.rglob("*.py")]
    found = [
        f"{path.relative_to(root)}:{node.lineno}: {ast.unparse(node)}"
        for path in paths
        if not any(part.startswith(EXEMPT) for part in path.relative_to(root).parts)
        for node in ast.walk(ast.parse(path.read_text()))
        if is_inexact(node)
    ]
    assert not found, "Use stages.exact_math or np.ldexp for these."


def test_scores_are_the_same_where_numpy_and_libm_take_other_paths(variant_folder, tmp_path):
    models = [variant_folder(name) for name in ("llama-yarn-mscale", "phi3-longrope", "qwen3.5")]
    models.append(write_gguf(models[-1], tmp_path / "recurrent.gguf"))
    optional = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    other = {"NPY_DISABLE_CPU_FEATURES": " ".join(optional)}
    other["GLIBC_TUNABLES"] = "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4"
    command = [sys.executable, "-c", SCORING, json.dumps(token_ids(48)), *map(str, models)]
    lines = subprocess.check_output(command, env=os.environ | other, timeout=200).splitlines()
    for model, line in zip(models, lines, strict=True):
        with Coordinator(model) as llm:
            assert llm.score(token_ids(48)) == json.loads(line), model
