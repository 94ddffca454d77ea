def right_digits(completion, row):
    """Returns the share of the code's digits that the agent has right."""
    code = str(row["answer"])
    return sum(said == digit for said, digit in zip(completion, code, strict=False)) / len(code)
