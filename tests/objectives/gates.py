"""Gates of a user's, for stored samples."""


def rejects_an_odd_digit(sample):
    assert sample.generation_logprobs is None and len(sample.policy_logprobs) == len(sample.completion_ids)
    return sample.row["rejected"] in sample.completion and any(digit in sample.completion for digit in "13579")
