"""Two parts of a reward, and a gate."""


def accuracy(completion, row):
    return float(completion.endswith(row["answer"]))


def brevity(completion, row):
    return 1 / (1 + abs(len(completion) - len(row["answer"])))


def is_empty(sample):
    return not sample.completion.strip()
