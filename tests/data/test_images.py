"""A row's images reach the prompt in any of the usual forms, or the row is refused with its cause."""

import base64
import json
import os
from functools import cache
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

from rl_core import BadInput
from rl_core.chat.template import Chat
from rl_core.data.prepare import prepare_datasets
from rl_core.model.source import describe_model
from rl_core.system import images
from rl_core.system.images import image_cache
from tests.builders import recipe
from tests.generator.pictured import file_of, mark
from tests.random_models import random_model
from tests.running import write_rows
from tests.serving import serving
from tests.vision_models import picture, vision_model

WIDE = file_of(picture(0))
TALL = file_of(picture(1, 24, 56))


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def text(words):
    return {"type": "text", "text": words}


def chat_of(*parts):
    return [{"role": "user", "content": list(parts)}]


def as_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)


def as_csv(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)


@cache
def seeing_chat():
    policy = recipe(model=vision_model()).policy
    return Chat(policy, describe_model(policy))


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "tall one").write_bytes(TALL)

    def prepare(rows, *overrides, save=write_rows, chat=None):
        if rows:
            save(tmp_path / "rows", [row | {"answer": "1"} for row in rows])
        config = recipe(f"data.train.data_path={tmp_path / 'rows'}", *overrides)
        return prepare_datasets(config, {}, chat or seeing_chat(), 2**30)

    return prepare


ASKED = "Is <image> like <image>?"
EMPTY = {"type": "image"}
URLS = [data_url(WIDE), data_url(TALL)]


def asked_with(first, second):
    return chat_of(text("Is "), first, text(" like "), second, text("?"))


FORMS = {
    "verl": (
        {"prompt": [{"role": "user", "content": ASKED}], "images": [{"bytes": WIDE}, {"bytes": TALL}]},
        as_parquet,
    ),
    "verl's files": ({"prompt": ASKED, "images": [{"image": "wide.png"}, {"image": "file://tall%20one"}]}, write_rows),
    "bytes": ({"problem": ASKED, "images": [WIDE, TALL]}, as_parquet),
    "trl": ({"prompt": asked_with(EMPTY, EMPTY), "images": URLS}, as_parquet),
    "base64": ({"question": ASKED, "images": [encoded(WIDE), encoded(TALL)]}, write_rows),
    "csv": ({"question": ASKED, "Images": ["wide.png", "tall one"]}, as_csv),
    "numbered": ({"question": "Is <image 1> like <image 2>?", "image_2": "tall one", "image_1": "wide.png"}, as_csv),
    "openai": ({"messages": asked_with(*({"type": "image_url", "image_url": {"url": url}} for url in URLS))}, as_csv),
    "responses": (
        {"responses_create_params": {"input": asked_with(*({"type": "input_image", "image_url": u} for u in URLS))}},
        write_rows,
    ),
    "transformers": (
        {"messages": asked_with({"type": "image", "path": "wide.png"}, {"type": "image", "url": URLS[1]})},
        as_parquet,
    ),
    "anthropic": (
        {"messages": asked_with(*({"type": "image", "source": {"data": encoded(each)}} for each in (WIDE, TALL)))},
        write_rows,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_prompt_and_keeps_the_files_as_they_are(prepare, form):
    row, save = FORMS[form]
    data = prepare([row], save=save)
    prompt = data.train[0][0]
    assert prompt.messages == [{"role": "user", "content": f"Is {mark(0)} like {mark(1, 24, 56)}?"}]
    assert [image_cache().path(image.hash).read_bytes() for image in prompt.images] == [WIDE, TALL]
    assert (data.reports[0].images, list(data.reports[0].warnings())) == (2, [])
    assert len(json.dumps(prompt.row)) < 600


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ({"prompt": "What?", "image": "wide.png"}, None, "{}What?"),
        ({"prompt": "", "image": "wide.png"}, None, "{}"),
        ({"prompt": "What?", "image": "wide.png", "image_url": "https://example.com/a.png"}, None, "{}What?"),
        ({"prompt": "What?", "image": "images/1.jpg", "decoded_image": URLS[0]}, None, "{}What?"),
        ({"prompt": "What?", "image": "wide.png"}, "{} See {image}.", "What? See {}."),
        ({"image": "wide.png"}, "Name <image>.", "Name {}."),
        ({"prompt": "What?", "image": "ubuntu:24.04", "images": []}, None, "What?"),
        ({"prompt": "What does the tag <image> do?"}, None, "What does the tag <image> do?"),
    ],
)
def test_an_image_without_a_place_goes_first_and_a_prompt_file_can_place_it(prepare, tmp_path, row, template, expected):
    (tmp_path / "prompt.txt").write_text(template or "{}")
    prompt = prepare([row], f"data.train.prompt_file={tmp_path}/prompt.txt").train[0][0]
    assert prompt.messages[0]["content"] == expected.format(mark(0))


def test_rows_that_differ_only_in_their_images_are_other_questions(prepare):
    rows = [{"prompt": "What?", "image": data_url(file_of(picture(seed)))} for seed in range(4)]
    data = prepare(rows, "data.train.split_validation_size=1")
    assert (len(data.train[0]), len(data.validation[0]), data.reports[0].left_out) == (3, 1, {})
    assert len(set(data.train[0].column("key"))) == 3


def test_a_changed_image_file_is_read_again_and_changes_the_datas_hash(prepare, tmp_path):
    before = prepare([{"prompt": "What?", "image": "wide.png"}])
    os.utime(tmp_path / "wide.png", (0, 0))
    assert prepare(None).reports == before.reports
    (tmp_path / "wide.png").write_bytes(TALL)
    after = prepare(None)
    assert after.train[0][0].messages[0]["content"] == f"{mark(1, 24, 56)}What?"
    assert after.reports[0].image_files_hash != before.reports[0].image_files_hash


ANIMATED = file_of(picture(0), "GIF", save_all=True, append_images=[picture(1)])
REFUSED = [
    ({"image": "lost.png"}, "column image, there is no file 'lost.png' in"),
    ({"image": data_url(b"<html>Not found</html>")}, "this is no image in any of the formats"),
    ({"image": data_url(WIDE[:-200])}, "an image is damaged"),
    ({"image": "data:image/png;base64,!"}, "not valid Base64"),
    ({"image": data_url(ANIMATED)}, "several frames"),
    ({"image": data_url(file_of(Image.new("1", (8000, 5001))))}, "more than 40,000,000 pixels"),
    ({"images": [{"image": "wide.png", "max_pixels": 9}]}, "its own max_pixels"),
    ({"images": ["wide.png", None]}, "should be bytes, a data URL or a file, not None"),
    ({"image": "wide.png", "images": ["wide.png"]}, "all hold images"),
    ({"prompt": ASKED, "images": ["wide.png"]}, "places for 2 images, and the row's columns hold 1"),
    ({"prompt": ASKED, "images": []}, "places for 2 images, and the row's columns hold 0"),
    ({"prompt": chat_of(EMPTY, text("?"))}, "places for 1 images"),
    ({"prompt": chat_of({"type": "image", "path": "wide.png"}, text("<image>"))}, "which the model keeps for images"),
    ({"video": "clip.mp4"}, "no video or audio"),
    ({"image": "wide.png", "audio": {"path": "a.wav"}}, "no video or audio"),
    ({"prompt": chat_of({"type": "video", "video": "clip.mp4"})}, "type video is not supported"),
    ({"prompt": chat_of({"type": "input_audio", "input_audio": {}})}, "type input_audio is not supported"),
    ({"prompt": chat_of(text(None))}, "needs a string under `text`, not None"),
]


@pytest.mark.parametrize(("cells", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_shown_is_refused_with_its_line(prepare, cells, cause):
    with pytest.raises(BadInput, match=f"line 2: .*{cause}"):
        prepare([{"prompt": "Fine"}, {"prompt": "What?"} | cells])


@pytest.mark.parametrize("cell", ["lost.png", ["lost.png"]])
def test_a_missing_file_that_a_prompt_file_names_is_text_only_for_a_model_without_a_tower(prepare, tmp_path, cell):
    (tmp_path / "prompt.txt").write_text("{} {image}")
    arguments = ([{"prompt": "What?", "image": cell}], f"data.train.prompt_file={tmp_path}/prompt.txt")
    with pytest.raises(BadInput, match=r"there is no file 'lost\.png'"):
        prepare(*arguments)
    policy = recipe(model=random_model("llama")).policy
    prompt = prepare(*arguments, chat=Chat(policy, describe_model(policy))).train[0][0]
    assert prompt.messages[0]["content"] == f"What? {cell}"


@pytest.mark.parametrize(("stored", "named"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_in_a_files_name_may_be_composed_or_not(prepare, tmp_path, stored, named):
    (tmp_path / normalize(stored, "café.png")).write_bytes(WIDE)
    prompt = prepare([{"prompt": "What?", "image": normalize(named, "café.png")}]).train[0][0]
    assert prompt.row["image"] == mark(0)


def test_a_rows_text_names_no_image_and_an_image_may_be_the_whole_prompt(prepare):
    prompt = prepare([{"prompt": f"Is {mark(0)} <image:>?"}]).train[0][0]
    assert (prompt.messages[0]["content"], prompt.images) == (f"Is {mark(0).replace(':', ': ')} <image: >?", ())
    prompt = prepare([{"image": "wide.png"}], "data.train.input_key=image").train[0][0]
    assert prompt.messages[0]["content"] == mark(0)


def test_a_file_past_the_limit_is_refused(prepare, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", len(WIDE) - 1)
    with pytest.raises(BadInput, match=r"line 1: .*MiB, and the limit is"):
        prepare([{"prompt": "What?", "image": "wide.png"}])


def test_a_model_without_a_tower_refuses_the_row(prepare):
    policy = recipe(model=random_model("llama")).policy
    with pytest.raises(BadInput, match=r"line 1: .*cannot take an image. The architectures that can are .*idefics3"):
        prepare([{"prompt": "What?", "image": "wide.png"}], chat=Chat(policy, describe_model(policy)))


@pytest.mark.slow
def test_a_hugging_face_dataset_gives_its_images_and_no_url_is_ever_fetched(prepare):
    import datasets

    def save(path, rows):
        columns = {"prompt": datasets.Value("string"), "answer": datasets.Value("string")}
        features = datasets.Features(columns | {"images": datasets.List(datasets.Image())})
        path.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows, features.arrow_schema), path / f"train-{len(rows)}.parquet")

    rows = [{"prompt": "What?", "images": [{"bytes": WIDE}]}]
    assert prepare(rows, save=save).train[0][0].messages[0]["content"] == f"{mark(0)}What?"
    asked = []

    def answer(*request):
        asked.append(request)
        return 404, {}

    with serving(answer) as url, pytest.raises(BadInput, match=r"row 3: .*is a URL, and Winnow fetches nothing"):
        prepare([*rows, {"prompt": "What?", "images": [{"path": f"{url}/a.png"}]}], save=save)
    assert asked == []


def test_a_url_is_refused(prepare):
    with pytest.raises(BadInput, match="is a URL, and Winnow fetches nothing"):
        prepare([{"messages": chat_of({"type": "image_url", "image_url": {"url": "https://example.invalid/a"}})}])


def test_a_stored_image_is_upright_and_in_rgb_on_white():
    def stored(image, kind="PNG", **options):
        return image_cache().open(image_cache().add(file_of(image, kind, **options)))

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    assert stored(picture(0), "JPEG", exif=turned).size == (24, 40)
    assert stored(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert stored(Image.new("I;16", (2, 2), 0x8000)).getpixel((0, 0)) == (128, 128, 128)
    for kind in ("BMP", "TIFF"):
        np.testing.assert_array_equal(stored(picture(0), kind), picture(0))
