"""Made-up text, for tests that need a corpus."""

import random


def stories(count, seed=0):
    """About 1 KB each, with enough distinct words for a vocabulary of some thousands."""
    syllables = [first + vowel + last for first in "bdfklmnprstw" for vowel in "aeiou" for last in ("", "n", "r")]
    draw = random.Random(0)
    words = ["".join(draw.choices(syllables, k=draw.randint(1, 3))) for _ in range(3000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    draw.seed(seed)

    def paragraph():
        sentences = (" ".join(draw.choices(words, weights, k=draw.randint(6, 16))) for _ in range(5))
        return " ".join(f"{sentence.capitalize()}." for sentence in sentences)

    return ["\n\n".join(paragraph() for _ in range(3)) + "\n" for _ in range(count)]


def write_stories(folder, count=100):
    folder.mkdir()
    for number, story in enumerate(stories(count)):
        (folder / f"{number:03d}.txt").write_text(story)
    return folder
