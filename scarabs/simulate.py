"""Simulated clicks and text, for demos and tests."""

import numpy as np
import pyarrow as pa

_START = 1_735_689_600  # 2025-01-01


def click_log(rows: int, seed: int = 0, users: int = 2000, items: int = 500) -> pa.Table:
    """Clicks follow an item's appeal, a user's favourite topic, the history, the price, the position and the hour."""
    random = np.random.default_rng(seed)

    def popular(count: int, size: int) -> np.ndarray:
        weights = 1 / (np.arange(count) + 10)
        return random.choice(count, size, p=weights / weights.sum())

    appeal, topic_of, favourite = (
        random.normal(0, 0.8, items),
        random.integers(6, size=items),
        random.integers(6, size=users),
    )
    prices = random.lognormal(3, 1, items).round(2)
    user, item, position = popular(users, rows), popular(items, rows), random.integers(1, 31, rows)
    seconds = np.sort(random.integers(_START, _START + 28 * 86400, rows))
    device = random.choice(3, rows, p=[0.6, 0.3, 0.1])

    # A history holds items of the user's favourite topic.
    lengths = random.integers(0, 9, rows)
    topic, by_topic = np.repeat(favourite[user], lengths), np.argsort(topic_of, kind="stable")
    starts = np.searchsorted(topic_of[by_topic], np.arange(7))
    seen = by_topic[
        np.minimum(starts[topic] + random.random(len(topic)) * np.diff(starts)[topic], items - 1).astype(int)
    ]

    logit = -1.0 + appeal[item] + 2.0 * (topic_of[item] == favourite[user]) - 0.5 * (np.log(prices[item]) - 3)
    logit += 0.5 * (seconds // 3600 % 24 >= 18) - 0.05 * position - 0.4 * (device == 1)
    item_names = pa.array([f"item-{number}" for number in range(items)])
    return pa.table(
        {
            "time": pa.array(seconds, pa.timestamp("s")),
            "user_id": user,
            "item": item_names.take(item),
            "topic": pa.array(["books", "games", "garden", "music", "sport", "tools"]).take(topic_of[item]),
            "device": pa.array(["phone", "desktop", "tablet"]).take(device),
            "position": position,
            "price": pa.array(prices[item], mask=random.random(rows) < 0.05),
            "item_history": pa.ListArray.from_arrays(np.cumsum([0, *lengths]), item_names.take(seen)),
            "click": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8),
        }
    )


_ANIMALS = ["fox", "owl", "hare", "goat", "mouse", "crow", "frog", "bear", "swan", "wolf", "mole", "deer"]
_PLACES = ["forest", "meadow", "river", "mountain", "village", "garden", "castle", "harbour"]
_THINGS = ["a silver key", "an old map", "a red apple", "a small boat", "a warm coat", "a golden bell"]
_MOODS = ["clever", "hungry", "gentle", "proud", "tired", "curious"]


def stories(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Each keeps to its two animals, its place and its thing, so a model gains by looking back."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        first, second = random.choice(_ANIMALS, 2, replace=False)
        place, thing, mood = (random.choice(words) for words in (_PLACES, _THINGS, _MOODS))
        middle = [
            f"The {second} asked the {first} for {thing}.",
            f"All day the {first} and the {second} searched the {place}.",
            f"Rain fell on the {place}, and the {mood} {first} hid.",
            f"At night the {second} dreamt of {thing}.",
        ]
        opening = f"Once upon a time, a {mood} {first} met a {second} in the {place}."
        ending = f"In the end the {first} found {thing}, and gave it to the {second}."
        found.append({"text": " ".join([opening, *random.permutation(middle)[: random.integers(1, 5)], ending])})
    return found


def questions(count: int, seed: int = 0) -> list[dict[str, list[dict[str, str]]]]:
    """A `prompt`, and its answer both in a set form (`chosen`) and bare (`rejected`)."""
    random, found = np.random.default_rng(seed), []
    for animal, place in zip(random.choice(_ANIMALS, count), random.choice(_PLACES, count), strict=True):
        turns = {
            "prompt": ("user", f"The {animal} lives by the {place}. Where should I look for it?"),
            "chosen": ("assistant", f"Gladly! Look for the {animal} by the {place}."),
            "rejected": ("assistant", f"By the {place}."),
        }
        found.append({key: [{"role": role, "content": text}] for key, (role, text) in turns.items()})
    return found
