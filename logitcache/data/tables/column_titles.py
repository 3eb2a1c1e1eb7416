"""The titles by which columns say what they hold."""

import re

PATH_TITLES = ("path", "file", "filename", "filepath", "image", "imagepath", "img")
ID_TITLES = ("imageid", "imagename", "imgid", "id", "idcode", "name", *PATH_TITLES)
LABEL_TITLES = (
    "label", "labels", "finelabel", "class", "cls", "category", "target", "tags",
    "labelname", "classname", "categoryname", "labelid", "classid", "categoryid",
)  # fmt: skip
_GUESS_TITLE = re.compile(r"(prediction|suggestion|alternative)\d*")
_BESIDE_A_GUESS = re.compile(r"tags|confidence\d*|.*probability")


def plain_title(title: str) -> str:
    """A title without case, punctuation and the struct that it is a field of."""
    return "".join(filter(str.isalnum, title.rpartition(".")[2].lower())) or title


def is_guess(title: str) -> bool:
    """Whether the column holds a model's answers, as in the files of `predict`, `eval` and `inspect`."""
    return bool(_GUESS_TITLE.fullmatch(plain_title(title)))


def is_about_guess(title: str) -> bool:
    """In such a file: whether the column holds answers, or says how sure they are."""
    return is_guess(title) or bool(_BESIDE_A_GUESS.fullmatch(plain_title(title)))
