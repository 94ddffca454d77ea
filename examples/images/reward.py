"""A reward that looks at the row's picture, so the rows need no answer."""


def one_for_red(completion, row):
    """The reply should end in 1 if the shape is red, and in 2 if it is blue."""
    (picture,) = row["images"]  # a PIL image
    red, _, blue = picture.getpixel((picture.width // 2, picture.height // 2))
    return float(completion.endswith("1" if red > blue else "2"))
