"""Reads a stepper's HTML as a browser would."""

import base64
import html
import json
import re
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


def pictures(stepper):
    """One for each position of the slider."""
    data = json.loads(html.unescape(re.search("data-steps='(.*?)'", stepper._repr_html_())[1]))
    return ["".join(data["pieces"][index] for index in picture) for picture in data["pictures"]]


def still(stepper):
    return base64.b64decode(re.search('base64,(.*?)"', stepper._repr_html_())[1]).decode()


def texts(stepper):
    """What the still picture says."""
    return [element.text for element in ElementTree.fromstring(still(stepper)).iter(f"{SVG}text")]


def boxes(stepper):
    """The lines of each box of the still picture."""
    groups = ElementTree.fromstring(still(stepper)).iterfind(f"{SVG}g/{SVG}g")
    return [[element.text for element in group.iter(f"{SVG}text")] for group in groups]
