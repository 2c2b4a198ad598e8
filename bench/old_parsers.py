"""Checks models with the oldest parsers that RKNN-Toolkit 1.x ships with.

    python3.7 -m pip install onnx==1.6.0 onnxruntime==1.5.2 protobuf==3.20.3
    python3.7 bench/old_parsers.py MODEL.onnx ...

Each model must pass onnx's checker and run. If MODEL.npz lies beside it, as `operator_tests.py
--keep` leaves it, the model must also give the outputs that are stored there.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32}


def check(path):
    onnx.checker.check_model(onnx.load(str(path)))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(str(path), options)
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if not path.with_suffix(".npz").exists():
        session.run(None, {each.name: np.ones(each.shape, TYPES[each.type]) for each in inputs})
        return
    arrays = list(np.load(str(path.with_suffix(".npz"))).values())
    results = session.run(None, {each.name: array for each, array in zip(inputs, arrays)})
    for got, want in zip(results, arrays[-len(outputs) :]):
        np.testing.assert_allclose(got, want, 1e-3, 1e-6)


def main():
    paths, failures = [Path(name) for name in sys.argv[1:]], 0
    for path in paths:
        try:
            check(path)
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            failures += 1
            print(f"{path.name}: {' '.join(str(error).split())[:300]}")
    versions = f"onnx {onnx.__version__} and onnxruntime {onnxruntime.__version__}"
    print(f"{len(paths) - failures} of {len(paths)} models pass in {versions}")
    return int(bool(failures or not paths))


if __name__ == "__main__":
    sys.exit(main())
