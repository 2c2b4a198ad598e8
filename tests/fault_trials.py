"""Running a fault's model through a vendor's compiler and simulator."""

from compiler_graphs import error, normal, run

from npuopt.codegen import Request

# Relative L2 errors. Rounding alone gives these models about 0.0005 in FP16, and 0.03 in INT8.
BOUNDS = {None: 0.003, "fp16": 0.003, "int8": 0.1}


def simulated_error(compiler, fault, model):
    """The error of `model` against the fault's own in onnxruntime, or why there is none."""
    feed = {"x0": normal(*fault.sizes)}
    calibration = [feed] if fault.precision == "int8" else []
    request = Request(fault.precision, calibration=calibration, feeds=[feed])
    build = compiler.build(model, request=request)
    if not build.outputs:
        return build.cause or build.not_simulated
    got, expected = build.outputs[0]["y0"], run(fault.model(), feed)["y0"]
    return error(got, expected) if got.shape == expected.shape else f"the shape is {got.shape}"


def is_right(found, fault):
    return isinstance(found, float) and found < BOUNDS[fault.precision]
