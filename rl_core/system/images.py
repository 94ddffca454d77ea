"""Checks images, and keeps each in one file that is named by its hash."""

import base64
import hashlib
import io
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rl_core.errors import BadInput
from rl_core.system.files import atomic
from rl_core.system.machine import home

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 40_000_000
_READ_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SUFFIXES = {"PNG": ".png", "JPEG": ".jpg"}
_MEDIA_TYPES = {".png": "image/png", ".jpg": "image/jpeg"}
_MAX_ADDED = 2**16
_ADDED: dict[bytes, str] = {}
"""The hash under which each recent file was stored. An agent sends all its images again with every request."""


@dataclass(frozen=True)
class ImageStore:
    """A folder of images. Each is upright and in plain RGB, so every engine decodes it to the same pixels."""

    folder: Path

    def add(self, data: bytes) -> str:
        """Stores the content of an image file, and returns its hash. It may raise `BadInput`."""
        digest = hashlib.sha256(data).digest()
        if (known := _ADDED.get(digest)) and known in self:
            return known
        data, suffix = _in_plain_form(data)
        path = self.folder / f"{hashlib.sha256(data).hexdigest()[:16]}{suffix}"
        if not path.exists() or path.read_bytes() != data:
            with atomic(path, durable=False) as partial:
                partial.write_bytes(data)
        if len(_ADDED) >= _MAX_ADDED:
            _ADDED.clear()
        _ADDED[digest] = path.stem
        return path.stem

    def __contains__(self, image_hash: str) -> bool:
        return self._find(image_hash) is not None

    def path(self, image_hash: str) -> Path:
        if path := self._find(image_hash):
            return path
        raise BadInput(f"The image {image_hash} is not in {self.folder}.")

    def open(self, image_hash: str) -> Image.Image:
        image = Image.open(self.path(image_hash))
        image.load()
        return image

    def size(self, image_hash: str) -> tuple[int, int]:
        """Returns the width and the height, without decoding the pixels."""
        with Image.open(self.path(image_hash)) as image:
            return image.size

    def data_url(self, image_hash: str) -> str:
        path = self.path(image_hash)
        return f"data:{_MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"

    def copy_from(self, other: "ImageStore", hashes: Iterable[str]) -> None:
        """Copies those of the images that this store does not have yet."""
        for image_hash in set(hashes):
            if image_hash not in self:
                source = other.path(image_hash)
                with atomic(self.folder / source.name) as partial:
                    shutil.copyfile(source, partial)

    def _find(self, image_hash: str) -> Path | None:
        if not image_hash.isalnum():
            return None
        paths = (self.folder / f"{image_hash}{suffix}" for suffix in _MEDIA_TYPES)
        return next(filter(Path.exists, paths), None)


def image_cache() -> ImageStore:
    """Returns the store that the engines read. It lies among the prepared datasets, whose rows name its images."""
    return ImageStore(home() / "datasets" / "images")


def check_file_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"an image has {size / 2**20:,.1f} MiB, and the limit is {MAX_BYTES // 2**20} MiB.")


def png_bytes(image: Image.Image) -> bytes:
    """Returns an image as a PNG file that the store keeps as it is."""
    file = io.BytesIO()
    _plain_pixels(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _in_plain_form(data: bytes) -> tuple[bytes, str]:
    """Returns the content and the suffix of the file to store. A file that is plain already stays as it is."""
    image = _decode(data)
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if image.format in _SUFFIXES and image.mode == "RGB" and is_upright and not image.has_transparency_data:
        return data, _SUFFIXES[image.format]
    return png_bytes(image), ".png"


def _decode(data: bytes) -> Image.Image:
    check_file_size(len(data))
    too_large = f"an image has more than {MAX_PIXELS:,} pixels, which is the limit."
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_READ_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise BadInput(too_large)
            if getattr(image, "is_animated", False) and image.format != "MPO":  # Phones add previews to a JPEG.
                raise BadInput("an image has several frames. Winnow trains on still images, and not on video.")
            image.load()
    except BadInput:
        raise
    except Image.DecompressionBombError:
        raise BadInput(too_large) from None
    except UnidentifiedImageError:
        raise BadInput(
            f"this is no image in any of the formats {', '.join(_READ_FORMATS)}: it begins with {data[:8]!r}."
        ) from None
    except Exception as error:  # Pillow's decoders have no common class for their errors.
        raise BadInput(f"an image is damaged: {str(error).rstrip('.')}.") from None
    return image


def _plain_pixels(image: Image.Image) -> Image.Image:
    """Turns an image upright, and lays it on white in 8-bit RGB."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip all but the darkest values to white.
        image = image.convert("I").point(lambda value: value / 256)
    elif image.mode in ("I", "F"):
        raise BadInput("an image has 32 bits for each pixel, so its range is unknown. Save it with 8 or 16.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    plain = image.convert("RGB")
    plain.info = {}
    return plain
