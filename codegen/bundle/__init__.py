"""A bundle: compiled parts, host parts, a manifest, and runners that need nothing of npuopt.

`script.py` joins the Python runner from the files that it lists, and a vendor's `runtime.py`. Those
run on boards, so they are Python 3.6, and import onnxruntime and Pillow only when needed. The C
runner is `c/`, a vendor's files, and what `constants.py` writes.
"""
