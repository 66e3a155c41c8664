"""A tool and an environment, as TRL's GRPOTrainer takes them. See docs/tools.md."""


def count_letter(word: str, letter: str) -> int:
    """Counts a letter in a word.

    Args:
        word: The word.
        letter: The letter to look for.
    """
    return word.count(letter)


class Jar:
    def reset(self, target: int = 3, **row: object) -> str:
        self.target = target
        self.beans = 0
        return f" Put {target} beans into the jar."

    def add_beans(self, count: int) -> int:
        """Adds beans to the jar, and returns how many it holds.

        Args:
            count: How many to add.
        """
        self.beans += count
        return self.beans

    def get_reward(self) -> float:
        return float(self.beans == self.target)
