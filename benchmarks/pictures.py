"""Draws the pictures of `demo-vision` and of the benchmark `vision`. `python -m benchmarks.pictures` writes the demo's.

Every row asks the same question, and each digit is equally common, so text alone gets a tenth of them right.
"""

import base64
import io
import json
import random

from PIL import Image, ImageDraw, ImageFont

from benchmarks.workloads import DATA

QUESTION = "What number is shown?"
SPLITS = {"train": range(160), "validation": range(160, 220)}
_EDGE = 192
_INKS = ["black", "navy", "darkgreen", "firebrick", "purple", "saddlebrown"]
_PAPERS = ["white", "lightyellow", "lightcyan", "mistyrose", "honeydew", "lavender"]


def draw(number: int) -> Image.Image:
    """Returns a picture of the number's last digit, whose size, place, slant and colours follow from the number."""
    chance = random.Random(number)
    picture = Image.new("P", (_EDGE, _EDGE), chance.choice(_PAPERS))
    centre = (_EDGE // 2 + chance.randint(-24, 24), _EDGE // 2 + chance.randint(-16, 16))
    font = ImageFont.load_default(chance.randint(100, 150))
    ImageDraw.Draw(picture).text(centre, str(number % 10), chance.choice(_INKS), font, anchor="mm", stroke_width=2)
    return picture.rotate(chance.uniform(-12, 12))


def row(number: int) -> dict[str, str]:
    file = io.BytesIO()
    draw(number).save(file, "PNG", optimize=True)
    image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"question": QUESTION, "answer": str(number % 10), "image": image}


if __name__ == "__main__":
    for split, numbers in SPLITS.items():
        (DATA / f"pictures-{split}.jsonl").write_text("".join(json.dumps(row(number)) + "\n" for number in numbers))
