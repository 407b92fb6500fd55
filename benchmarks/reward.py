"""A reward that tells a random model's replies apart, and costs nothing."""


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
