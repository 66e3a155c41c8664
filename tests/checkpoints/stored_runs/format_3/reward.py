def score(completion_ids):
    return [sum(ids) % 5 / 4 for ids in completion_ids]


class LeastSeen:
    def __init__(self, rows, extra):
        self.state = {"draws": [extra["start"]] * len(rows)}

    def pick(self):
        index = self.state["draws"].index(min(self.state["draws"]))
        self.state["draws"][index] += 1
        return index
