"""`activation(alpha * product + bias + beta * c)`, and the parts of it that other products take."""

from functools import partial

from ..graph import MATRIX, MIRROR, RESULT, ROW, SCALAR, Epilogue, Input, Output
from ..nodes import PRODUCT, activate, narrow
from ..operation import Operation

_alpha, _beta = Input("alpha", SCALAR), Input("beta", SCALAR)
_bias = Input("bias", ROW, RESULT, is_optional=True)
_c = Input("c", MATRIX, RESULT, is_optional=True)
_output = partial(Output, dtype=RESULT)

_biased = PRODUCT * _alpha.node + _bias.node
_pre = narrow(_c.node * _beta.node + _biased)
LINEAR = Epilogue(
    (_alpha, _beta, _bias, _c),
    (_output("out", activate(_pre)), _output("pre", _pre, is_optional=True)),
)
_ADDING = Epilogue(LINEAR.inputs, LINEAR.outputs[:1])
_BIASED = Epilogue((_alpha, _bias), (_output("out", activate(narrow(_biased))),))

_scaled = narrow(PRODUCT * _alpha.node)
SYMMETRIC = Epilogue(
    (_alpha,), (_output("out", _scaled), _output("mirror", _scaled, MIRROR, is_optional=True))
)

_linear = partial(Operation, is_linear=True, is_derived=False)
OPERATIONS = {
    "gemm": _linear(LINEAR, has_groups=True),
    "scaled_gemm": _linear(_ADDING, "quantized", is_quantized=True),
    "grouped_scaled_gemm": _linear(_BIASED, "grouped", is_quantized=True, is_grouped=True),
    "mixed_gemm": _linear(_BIASED, "quantized", is_quantized=True),
    "triangular_gemm": _linear(SYMMETRIC, "blas3"),
    "complex_gemm": _linear(LINEAR, "complex"),
}
