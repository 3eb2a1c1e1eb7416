"""How many labels `review`'s queue needs, against labelling at random. The folders' names are the answers.

python benchmarks/labelling.py CACHE TEST_CACHE [--seeds 3]

Both caches are plain ones from the same teacher with class names, of the training and the test photos in class folders.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from logitcache.config.review import ReviewConfig
from logitcache.stages.review import choosing
from logitcache.stages.review.head import Head, Inputs
from logitcache.stages.review.subject import Subject
from logitcache.training import logistic

COUNTS, STEP = (50, 100, 150, 200, 300, 400, 600, 800), 10


def inputs_of(cache: Path) -> tuple[Inputs, list[str]]:
    subject = Subject(ReviewConfig(cache=cache))
    head = Head(subject)
    answers = [Path(own[0]).parent.name for own in subject.files]
    return head.inputs(head.classes(head.first_described(), ())), answers


def curve(train: tuple[Inputs, list[str]], test: tuple[Inputs, list[str]], seed: int, by_queue: bool) -> list[float]:
    """The top-1 at each of `COUNTS`. The head is fitted again every `STEP` labels, and tuned at each count."""
    order = np.random.default_rng(seed).permutation(len(train[1]))
    inputs = Inputs(train[0].classes, train[0].features[order], train[0].prior[order])
    truth = torch.tensor([inputs.classes.place_of(name) for name in test[1]])
    labels, penalty, temperature, scores = dict[int, str](), logistic.UNTESTED_PENALTY, 1.0, []
    for count in COUNTS[: 6 if by_queue else None]:
        while len(labels) < count:
            chosen = range(len(labels), count)
            if by_queue:
                marked = np.isin(np.arange(len(order)), list(labels))
                chosen = choosing.queue(inputs.features, inputs.probabilities(labels, penalty, temperature), marked)[
                    :STEP
                ]
            labels |= {photo: train[1][order[photo]] for photo in chosen}
        fit = logistic.fit(inputs.problem(labels), seed=0)
        penalty, temperature = fit.penalty, fit.temperature
        logits = test[0].prior + test[0].features @ fit.weight.T + fit.bias
        scores.append(100 * float((logits.argmax(1) == truth).float().mean()))
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("caches", type=Path, nargs=2)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    both = [inputs_of(cache) for cache in given.caches]
    at_random, queued = (np.mean([curve(*both, n, way) for n in range(given.seeds)], 0) for way in (False, True))
    print("| labels | at random | from the queue | random labels for the same top-1 |\n|--:|--:|--:|--:|")
    for count, theirs, ours in zip(COUNTS, at_random, queued):
        needed = np.interp(ours, at_random, COUNTS, right=np.inf)
        print(
            f"| {count} | {theirs:.1f} | {ours:.1f} | {f'over {COUNTS[-1]}' if needed == np.inf else round(needed)} |"
        )
