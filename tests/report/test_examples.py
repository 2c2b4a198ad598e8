"""The HTML report's pictures, with the float and the INT8 answers side by side."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from square_scenes import square_finder, write_scenes

from npuopt import Report


def test_the_page_has_the_pictures_and_says_so_and_the_json_has_none(cli):
    onnx.save(square_finder(), "m.onnx")
    write_scenes(Path("photos"))
    flags = "--quantize int8 --data photos --std 255 --resize letterbox"

    code, said = cli(f"m.onnx -t rk3588 {flags} --report r.html --report r.json")

    page = Path("r.html").read_text(encoding="utf-8")
    assert code == 0 and "holds these pictures of yours" in page and "your pictures" in said
    shown = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)" alt="([^"]*)">', page)
    names = re.findall(r"<code>(\d+\.png)</code>", page)
    assert len(shown) == 2 * len(names) == 8
    assert all(re.fullmatch(r"([01]: \d\.\d\d(, |$)){3}", text) for _, text in shown)
    first = np.asarray(Image.open(io.BytesIO(base64.b64decode(shown[0][0]))), float)
    photo = Image.open(Path("photos", names[0])).resize((480, 240))
    assert np.abs(first[120:360] - photo).mean() < 10
    assert (
        shown[0][0] not in Path("r.json").read_text()
        and not Report.load("r.json").accuracy.examples
    )
