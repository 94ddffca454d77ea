"""A reward with a hole in it: it pays for any reply that contains the answer's digits."""


def has_digits(completion, row):
    return float(set(row["expected_answer"]) <= set(completion))
