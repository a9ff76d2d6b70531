"""Drawn screenshots, night shots and close-ups of paint."""

import random

from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

PHONE = (1170, 2532)


def centred(picture, size, colour):
    frame = Image.new(picture.mode, size, colour)
    frame.paste(picture, ((size[0] - picture.width) // 2, (size[1] - picture.height) // 2))
    return frame


def screenshot(picture, background="black", ink="white", toolbars=None):
    """A phone's gallery, with its clock, battery, buttons and strip of other photos."""
    screen = centred(ImageOps.contain(picture, (PHONE[0], 1600)), PHONE, background)
    pen = ImageDraw.Draw(screen)
    if toolbars:
        pen.rectangle((0, 0, 1170, 290), toolbars)
        pen.rectangle((0, 2280, 1170, 2532), toolbars)
    pen.text((90, 40), "9:41", ink, font_size=52)
    pen.text((400, 170), "Yesterday 16:20", ink, font_size=48)
    pen.rounded_rectangle((1020, 50, 1100, 88), 10, ink)
    for left in range(100, 1100, 290):
        pen.ellipse((left, 2330, left + 70, 2400), outline=ink, width=6)
    for left in range(300, 900, 70):
        screen.paste(picture.resize((60, 90)), (left, 2160))
    pen.rounded_rectangle((380, 2490, 790, 2505), 7, ink)
    return screen


MARGINS = {
    "a black screen": lambda x: centred(ImageOps.contain(x, (1170, 1600)), PHONE, "black"),
    "a dark gallery": screenshot,
    "a light gallery": lambda x: screenshot(x, "white", "black"),
    "a gallery with toolbars": lambda x: screenshot(x, toolbars="#2b2b2b"),
    "black side bars": lambda x: centred(x, (3 * x.width + 6, x.height), "black"),
    "white all round": lambda x: centred(x, (2 * x.width + 10, 2 * x.height + 6), "white"),
    "black all round": lambda x: centred(x, (2 * x.width + 10, 2 * x.height + 6), "black"),
    "a thin border": lambda x: ImageOps.expand(x, 11, "white"),
}


def grain(size, seed, levels):
    noise = Image.frombytes("L", size, random.Random(seed).randbytes(size[0] * size[1]))
    return noise.point(lambda level: level * levels // 256).convert("RGB")


def night(scene, shape, box, *, noise, glow):
    """Darkness, but for one patch of the scene."""
    lit = Image.new("L", scene.size)
    getattr(ImageDraw.Draw(lit), shape)(box, 255)
    dark = grain(scene.size, 0, noise)
    return Image.composite(scene, dark, lit.filter(ImageFilter.GaussianBlur(glow)))


def paint(seed, scratches=3, shading=60, size=(1200, 900), seam=False):
    """The same panel in the same light, whatever the seed, which places the scratches."""
    light = Image.linear_gradient("L").rotate(90).resize(size)
    panel = ImageOps.colorize(light, (60, 80, 120), (60 + shading, 80 + shading, 120 + shading))
    chance, pen = random.Random(seed), ImageDraw.Draw(panel)
    if seam:
        pen.line((0.2 * size[0], 0, 0.25 * size[0], size[1]), "black", 6)
    for _ in range(scratches):
        x, y = chance.uniform(0.1, 0.7) * size[0], chance.uniform(0.2, 0.8) * size[1]
        end = (x + chance.uniform(0.1, 0.25) * size[0], y + chance.uniform(-0.15, 0.15) * size[1])
        pen.line((x, y, *end), (225, 225, 225), 3)
    return ImageChops.add(panel, grain(size, seed, 6))
