"""Pictures that SmolVLM can describe, and chats about them."""

import io

from PIL import Image, ImageDraw, ImageFont

from tests.support.media import data_url

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}


def drawing(size, draw, format="PNG"):
    draw(ImageDraw.Draw(image := Image.new("RGB", size, "white")))
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def sign(word):
    font = ImageFont.load_default(110)
    return drawing((640, 240), lambda x: x.text((320, 120), word, "black", font, anchor="mm"))


CIRCLE = drawing((400, 400), lambda x: x.ellipse((60, 60, 340, 340), "red"))
SQUARE = drawing((300, 420), lambda x: x.rectangle((50, 110, 250, 310), "blue"), "JPEG")
# A question, its picture, and a word of any sensible answer.
QUESTIONS = [
    ("What color is the shape?", CIRCLE, "red"),
    ("What color is the shape?", SQUARE, "blue"),
    ("What word is written here?", sign("HELLO"), "hello"),
]


def asking(question, *files):
    parts = [{"type": "image_url", "image_url": {"url": data_url(x)}} for x in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
