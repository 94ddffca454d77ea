"""Users' code that takes images, or returns them."""

import base64
import io
import json
import os
import urllib.request

from PIL import Image


def plain(width):
    return Image.new("RGB", (width, 24), (width, 0, 0))


def width(completion, row):
    return row["image"].width


async def width_later(completion, row):
    return row["image"].getpixel((0, 0))[0]


def widths_for_trl(completions, image, **_):
    return [each.width for each in image]


class Screen:
    def __init__(self, row):
        self.width = row["image"].width

    def shot(self, form: str):
        """Takes a screenshot."""
        picture = plain(self.width + 1)
        file = io.BytesIO()
        picture.save(file, "PNG")
        return {
            "alone": picture,
            "bytes": file.getvalue(),
            "listed": ["Here:", picture],
            "trl": [{"type": "image", "image": picture}, {"type": "text", "text": "Here"}],
            "mcp": [{"type": "image", "data": base64.b64encode(file.getvalue()).decode(), "mimeType": "image/png"}],
            "record": {"title": "Here", "screen": picture},
            "file": [{"type": "image", "image": __file__}],
            "broken": file.getvalue()[:40],
        }[form]

    def reward(self, completion):
        return 1


class Maze:
    def reset(self, image):
        return plain(image.width + 1)

    def step(self, action):
        return {"view": plain(50)}, 1, action == "stop"


def agent(row):
    """Passes its row's picture on to the policy."""
    content = [{"type": "image_url", "image_url": {"url": row["image"]}}, {"type": "text", "text": row["prompt"]}]
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"messages": [{"role": "user", "content": content}]}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]
