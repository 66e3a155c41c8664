def score(completion_ids):
    return [sum(ids) % 5 / 4 for ids in completion_ids]
