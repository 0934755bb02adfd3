"""Rendering of self-contained HTML pages, with embedded images and escaped user-supplied text."""

import io
from base64 import b64encode
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined
from numpy.typing import NDArray
from PIL import Image

MAX_PNG_SIZE = 64  # Images with a longer side, in pixels, are embedded as JPEG.
JPEG_QUALITY = 85


def render_template(template_path: Path, **variables: object) -> bytes:
    """Render a Jinja template to UTF-8. It can use the filters `percent` and `commas`."""
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["percent"] = _format_percent
    environment.filters["commas"] = "{:,}".format
    template = environment.from_string(template_path.read_text(encoding="utf-8"))
    html = template.render(variables)
    return html.encode(errors="replace")  # A file name may contain bytes that are not UTF-8.


def encode_data_uri(pixels: NDArray[np.uint8], max_size: int) -> str:
    """Return an image as a data URI, downscaled to at most `max_size` pixels on each side."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image_format = "png" if max(image.size) <= MAX_PNG_SIZE else "jpeg"
    image.thumbnail((max_size, max_size))
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=JPEG_QUALITY)
    return f"data:image/{image_format};base64,{b64encode(buffer.getvalue()).decode()}"


def _format_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.2%}"
