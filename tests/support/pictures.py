"""Pictures that tests draw, and the ways to put them into a chat."""

import base64
import random
from io import BytesIO

from PIL import Image, ImageDraw


def draw(seed=0, size=(96, 64)):
    """Boxes and discs of random colours. No turn or mirror of it is the same picture."""
    rng = random.Random(seed)
    picture = Image.new("RGB", size, tuple(rng.randbytes(3)))
    pen = ImageDraw.Draw(picture)
    for shape in (pen.rectangle, pen.ellipse) * 6:
        (left, right), (top, bottom) = (sorted(rng.sample(range(side), 2)) for side in size)
        shape((left, top, right, bottom), fill=tuple(rng.randbytes(3)))
    return picture


def saved(picture, format="PNG", **options):
    file = BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(source):
    """Takes a picture, the bytes of a file, or a URL."""
    if isinstance(source, Image.Image):
        source = saved(source)
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


def chat(*items):
    """One user message of texts, pictures, files and ready-made parts."""
    return [{"role": "user", "content": [_part(item) for item in items]}]


def _part(item):
    if isinstance(item, dict):
        return item
    return text_part(item) if isinstance(item, str) else image_part(item)
